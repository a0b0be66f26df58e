"""Results compared with labels: ROC, FROC and Dice, with confidence intervals over patients."""
