paths:
  .github/workflows/reusable-nightly.yml:
    ignore:
      # actionlint 1.7.12 does not know GitHub's $/ form of `uses` yet.
      - 'specifying action "\$/\.github/actions/install" in invalid format'
