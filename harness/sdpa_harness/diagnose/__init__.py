"""From a failure to its smallest case, its trigger and a script that shows it; and a search for new failures."""
