"""Discovery of the slides to analyse: command-line inputs and the watched inbox."""
