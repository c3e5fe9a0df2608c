
/**:
  ros__parameters:
    normalize: true
    use_intensity: true
    map_frame: "map"
    odom_frame: "odom"
    base_frame: "base_link"
    transform_tolerance: 0.1
    publish_odom_tf: "auto"
    threads: 0
    autostart: true
    find_points: true
    reliability: "auto"

/**/segmenter:
  ros__parameters:
    weights: "default"
    device: "auto"
    backend: "auto"
    precision: "auto"
    obstacle_height: 0.15

/**/detector:
  ros__parameters:
    weights: "default"
    device: "auto"
    backend: "auto"
    precision: "auto"
    min_score: 0.4
    second_stage: "off"
    start_score: 0.9
    max_unseen: 1.5

/**/localizer:
  ros__parameters:
    weights: "default"
    device: "cpu"
    voxel_size: 0.5
    max_range: 80.0
    min_overlap: 0.45
    max_uncertainty: 2.0
    deskew: true
