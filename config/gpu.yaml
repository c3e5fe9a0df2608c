# The papers' full-size networks, with their authors' nuScenes weights: see docs/checkpoints.md.
# They take seconds a scan on a CPU, so use them with a GPU.

/**/segmenter:
  ros__parameters:
    weights: ptv3-nuscenes

/**/detector:
  ros__parameters:
    # Its authors publish it only on Google Drive: download it, and save it here.
    weights: ~/.cache/pt3_perception/largekernel3d-nuscenes.pth
    # Its scores run lower than the default's. These two have not been tuned on real output.
    min_score: 0.1
    start_score: 0.6
