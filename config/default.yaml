# Every setting at its default. Written by `make reference`: edit a copy.

/**:
  ros__parameters:
    # Level the scan on its ground plane and rescale its intensity. If false, the network gets the raw scan.
    normalize: true
    # Height (m) of the scan's origin above the ground. If unset, from TF or estimated.
    # sensor_height:
    # The up vector in the scan's frame. If unset, from TF or +z, refined by the ground plane.
    # up:
    # Whether the networks use intensity.
    use_intensity: true
    # Self-filter box (m): min x, y, z, then max x, y, z, in `base_frame`, or without TF in the scan's frame. Or a list of boxes, each `{box: [...], frame: NAME}` with an optional TF frame. Returns inside are invalid.
    # body:
    # The map frame (REP 105).
    map_frame: "map"
    # The continuous odometry frame (REP 105).
    odom_frame: "odom"
    # The robot's base frame. If it is not in TF, the topmost frame that is fixed to the sensor.
    base_frame: "base_link"
    # Prepended to `odom_frame` and `base_frame`, as `robot/` gives `robot/odom`, for one of several robots that share `/tf` and `map_frame`.
    # frame_prefix:
    # The LiDAR's own TF frame, for clouds that are published in another, such as `odom`. If empty, the only frame on the robot that is named like a LiDAR, or else the base.
    # sensor_frame:
    # The TF frame of boxes, tracks and velocities, such as `map`, `odom` or `base_link`. If empty, the scan's.
    # output_frame:
    # Time (s) by which `map` to `odom` is post-dated, and by which TF may lag a scan.
    transform_tolerance: 0.1
    # Whether to publish `odom` to the base. `auto` does unless another node publishes it.
    publish_odom_tf: "auto"
    # Cloud topics of additional LiDARs, which are merged into the first one's frame.
    # extra_points:
    # The longest time (s) that a scan waits for other LiDARs, TF, the IMU and the wheels.
    sync_timeout: 0.1
    # Time (s) without a fresh scan until an ERROR is reported. If unset, three scan periods.
    # input_timeout:
    # Accept a cloud that equals the previous one but for its stamp, as from a simulator with no noise. If false, it indicates a frozen driver.
    allow_identical_clouds: false
    # CPU threads for each network. 0 divides the cores among the concurrent stages.
    threads: 0
    # Configure and activate on startup. If false, the node waits for a lifecycle manager.
    autostart: true
    # If `points` has no publisher and is not remapped, subscribe to the only other cloud topic.
    find_points: true
    # QoS reliability of the cloud subscriptions. `auto` matches the publisher.
    reliability: "auto"

/**/segmenter:
  ros__parameters:
    # Height (m) above the local ground from which a point of any class is an obstacle, and the depth from which a drop is one.
    obstacle_height: 0.15
    # The robot's height (m). What is higher above the ground is not in the grid or the scan.
    max_obstacle_height: 2.0
    # Distance (m) from the sensor to each side of the occupancy grid.
    grid_range: 20.0
    # Size (m) of the occupancy grid's cells.
    grid_resolution: 0.1
    # `default`, `rangevit`, `ptv3-nuscenes`, a file from `pt3 train`, or an author's `.pth`.
    weights: "default"
    # `cpu`, `cuda` or `cuda:N`. `auto` selects a GPU if torch finds one.
    device: "auto"
    # The backend for sparse operations. `auto` is `triton` on a GPU and `cpu` elsewhere.
    backend: "auto"
    # `auto` multiplies in 16 bits on a GPU or an x86 CPU with AVX2; `float32` never does.
    precision: "auto"
    # For a PTv3 `.pth`: `v1.5.2` if it was trained with Pointcept 1.5.2 or later, otherwise `v1.5.1`.
    # wiring:
    # For RangeViT: the directory of its image encoder. If unset, downloaded from the model hub.
    # encoder:
    # In `Pipeline` and the nodes, average each place's class probabilities over recent scans.
    fuse_labels: true

/**/detector:
  ros__parameters:
    # `default`, `rangevit`, `ptv3-nuscenes`, a file from `pt3 train`, or an author's `.pth`.
    weights: "default"
    # `cpu`, `cuda` or `cuda:N`. `auto` selects a GPU if torch finds one.
    device: "auto"
    # The backend for sparse operations. `auto` is `triton` on a GPU and `cpu` elsewhere.
    backend: "auto"
    # `auto` multiplies in 16 bits on a GPU or an x86 CPU with AVX2; `float32` never does.
    precision: "auto"
    # Boxes with a lower score are dropped: a number, or one by class, as in `{car: 0.6}`. If unset, the weights' per-class thresholds.
    # min_score:
    # Classifier weights that rescore and relabel the boxes: `default`, a file, or `off`.
    second_stage: "off"
    # Score that confirms a track immediately. A lower score needs detections in several scans.
    start_score: 0.9
    # Time (s) for which a track keeps its id without a detection.
    max_unseen: 1.5

/**/localizer:
  ros__parameters:
    # `default`, or the path of a file from `pt3 train`.
    weights: "default"
    # The device for FLAT: `cpu`, `cuda`, `cuda:N` or `auto`.
    device: "cpu"
    # A PCD, PLY or LAS file, or a directory of them, in meters. If empty, a map is built online.
    # map:
    # Voxel size (m) to which scans are downsampled for tracking.
    voxel_size: 0.5
    # Returns beyond this range (m) are not used for localization.
    max_range: 80.0
    # Fraction of a scan's structure (all but level surfaces) that must lie on the map.
    min_overlap: 0.45
    # Standard deviation (m) above which a dead-reckoned pose is lost, as in a long tunnel.
    max_uncertainty: 2.0
    # Start from the last verified pose in `map`, if the scan confirms it. Enable it only for a robot that is not moved while off: where places look alike, the stored pose decides.
    restore_last_pose: false
    # Block until a relocalization search finishes, which makes results deterministic. If unset, false in nodes and true in Python. `pt3 run` always blocks.
    # wait_for_search:
    # Motion-compensate scans that have per-point time. Disable it if the driver deskews.
    deskew: true
