# TD-MPC at the paper's size on the xArm's images. Needs a GPU, and --data.demonstrations. Never run to its end.
monitor: val/success
model:
  class_path: TDMPC
  init_args:
    predict_termination: false
data:
  env: simxarm
  env_kwargs: {obs_type: pixels}
  offline_steps: 25000
  total_steps: 5e4
  normalize_observations: false
  test_episodes: 50
  buffer:
    class_path: PrioritizedReplayBuffer
    init_args:
      capacity: 5e4
