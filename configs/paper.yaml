# The values that Bejnordi et al. (2016) publish. They suit scans at 0.243 µm/px, and need a model of their own:
#
#   gpudcis train tissue masks.csv -o paper-model --config configs/paper.yaml
#   gpudcis train regions slides.csv --from-scratch -o paper-model --config configs/paper.yaml
#   gpudcis run slides -o out --model paper-model
#
# docs/method.md lists what still differs from the paper.
analysis:
  middle_mpp: 0.97                # and so 3.88 for the coarse scale, and 0.485 for texture
  fine_mpp: 0.243
  coarse_superpixel_um: 274       # 5000 pixels
  middle_superpixel_um: 43.4      # 2000 pixels
  fine_superpixel_um: 7.7         # 1000 pixels
  texture_superpixel_um: 34.4     # 5000 pixels
  background_density: 0.2
  background_channel_density: 0.25
  background_share: 0.9
  confidence: 0.7
  link_um: 17.4                   # T: the diameter of two fine superpixels
  prune_um: 96                    # F: its unit is not published; the default's ratio to the superpixel
training:
  augmented_copies: 0
  classifiers: [boosting]         # the best of its three
  features: [texture, architecture]
