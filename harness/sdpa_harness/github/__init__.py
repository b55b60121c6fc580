"""The steps of our GitHub action and of the reusable nightly workflow. None of them imports torch."""
