# DQN on Atari (Pong unless --data.env says otherwise). Needs the atari extra. Never run to its end.
model:
  class_path: DQN
  init_args:
    warmup_steps: 1e5
    target_update_every: 1000
    epsilon_end: 0.01
    double: true
data:
  env: ALE/Pong-v5
  atari: true
  total_steps: 1e7
  val_every: 2.5e5
  test_episodes: 30
  buffer:
    class_path: ReplayBuffer
    init_args:
      capacity: 1e5
