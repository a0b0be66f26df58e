training:
  augmented_copies: 1
  classifiers: [ridge]
  features: [network]
  prior_odds: {dcis-benign: 0.3, invasive-benign: 1.3, invasive-dcis: 0.8}
  data: |
    **For non-commercial research only.**

    About a third of the patients of the fields, tiles and patches that the network was trained on, under the same terms.
    Their regions were measured by another network, which was trained without them, so the classifier is fitted to the
    errors that a network makes on new patients. The thresholds were chosen by the rate of false flags on their benign
    images. There is no whole slide, and no atypical hyperplasia.
