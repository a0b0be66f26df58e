"""Quality checks, which exclude what is not readable H&E tissue and measure how much tissue that loses."""
