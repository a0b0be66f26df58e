training:
  data: |
    **For non-commercial research only.**

    - Epithelium masks of invasive breast cancers from three laboratories: 32 images outlined by a pathologist
      (Janowczyk and Madabhushi, J Pathol Inform 2016), and 117 from NKI and VGH with that study's labels (Beck et al.,
      Sci Transl Med 2011). No licence was found for either source; treat them as research-only. Their pixel sizes are
      estimates.
    - Sparse outlines of epithelium, stroma, lymphocytes, necrosis and fat on fields of BACH part A (Aresta et al.,
      Medical Image Analysis 2019; CC BY-NC-ND 4.0). These outlines are model-labelled, and no pathologist has checked
      them. They are the only source of the lymphocyte and necrosis classes.
