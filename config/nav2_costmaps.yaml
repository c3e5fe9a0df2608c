# Nav2's costmaps on the segmenter's terrain outputs; see docs/terrain.md.
# Replace the two costmap sections of your Nav2 parameter file by these. Set `robot_radius` here,
# and the robot's height in the segmenter's `max_obstacle_height`. In a namespace, prefix the topics.

local_costmap:
  local_costmap:
    ros__parameters:
      update_frequency: 10.0
      publish_frequency: 2.0
      global_frame: odom
      robot_base_frame: base_link
      robot_radius: 0.4
      rolling_window: true
      width: 20  # at most twice the segmenter's `grid_range`
      height: 20
      resolution: 0.1
      track_unknown_space: true
      use_maximum: false  # so that the grid overwrites the scan's layer, with unknown cells too
      always_send_full_costmap: true
      plugins: [scan_layer, terrain_layer, inflation_layer]
      # Its `expected_update_rate` stops the controller if the segmenter stops. A StaticLayer has none.
      scan_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        # Nav2 filters by z in `global_frame`, for the layer and again for each source. On a hill
        # that drops every obstacle, so both ranges are open. The segmenter filters by height.
        min_obstacle_height: -10000.0
        max_obstacle_height: 10000.0
        observation_sources: scan
        scan:
          topic: /segmenter/scan
          data_type: LaserScan
          marking: true
          clearing: true
          inf_is_valid: true
          expected_update_rate: 0.5
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          obstacle_max_range: 10.0
          raytrace_max_range: 11.0
      terrain_layer:
        plugin: nav2_costmap_2d::StaticLayer
        map_topic: /segmenter/occupancy_grid
        map_subscribe_transient_local: false
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        cost_scaling_factor: 3.0
        inflation_radius: 0.9

global_costmap:
  global_costmap:
    ros__parameters:
      update_frequency: 2.0
      publish_frequency: 1.0
      global_frame: map
      robot_base_frame: base_link
      robot_radius: 0.4
      resolution: 0.1
      track_unknown_space: true
      always_send_full_costmap: true
      plugins: [static_layer, scan_layer, inflation_layer]
      static_layer:  # nav2_map_server, with the files of `pt3 map --occupancy-grid`
        plugin: nav2_costmap_2d::StaticLayer
        map_subscribe_transient_local: true
      scan_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        min_obstacle_height: -10000.0
        max_obstacle_height: 10000.0
        observation_sources: scan
        scan:
          topic: /segmenter/scan
          data_type: LaserScan
          marking: true
          clearing: true
          inf_is_valid: true
          expected_update_rate: 0.5
          min_obstacle_height: -10000.0
          max_obstacle_height: 10000.0
          obstacle_max_range: 10.0  # below `grid_range`, at which Nav2 places each inf
          raytrace_max_range: 11.0
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer
        cost_scaling_factor: 3.0
        inflation_radius: 0.9
