training:
  network_steps: 14000
  data: |
    **For non-commercial research only.**

    - 268 microscope fields of BACH part A (ICIAR 2018; Aresta et al., Medical Image Analysis 2019), each with one
      diagnosis by two medical experts. CC BY-NC-ND 4.0, whose no-derivatives term may bear on passing this model on.
      Most patients are unknown, and the in situ fields may include lobular carcinoma in situ.
    - 75 scanned tiles of UNMaSk (Narayanan et al., npj Breast Cancer 2021), with that study's outlines of carcinoma in
      situ. Published as training data with no licence; treat them as research-only. Their diagnoses and their grouping
      by patient are model-labelled.
    - 240 scanned patches of BreastPathQ (Petrick et al., J Med Imaging 2021), after neoadjuvant therapy, with tumour
      cellularity scored by a pathologist. No licence was found; treat them as research-only. The division of the
      carcinoma into invasive and in situ is model-labelled.
    - The invasive cancers with epithelium masks that the forests were trained on, under the same terms.
    - Outlines of tissue, blood, vessel wall, calcification, debris, cautery, folds and invasive areas on the first
      three sources. These are model-labelled, and no pathologist has checked them.
    - Simulated artefacts, and one synthetic slide in the style of `gpudcis demo`. The demo is therefore no evidence of
      accuracy.
