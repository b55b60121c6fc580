from sdpa_harness.cli import main

main()
