# A small TD-MPC on PushT's keypoints, from demonstrations alone. Needs the pusht extra, and --data.demonstrations.
monitor: val/score
model:
  class_path: TDMPC
  init_args:
    lr: 1e-3
    lr_schedule: cosine
    gamma: 0.97
    batch_size: 128
    horizon: 5
    n_action_steps: 5
    latent_size: 64
    hidden_sizes: [128, 128]
    encoder_size: 128
    num_critics: 2
    predict_termination: false
    tau: 0.01
    value_coef: 0.03
    actor_coef: 30
    detach_actor: false
    # The model can judge only actions like the demonstrated ones, so it picks the best of the policy's own plans.
    iterations: 1
    num_samples: 0
    num_policy_samples: 16
    num_elites: 1
    uncertainty_penalty: 0
    compile: true
data:
  env: pusht
  offline_steps: 30000
  total_steps: 30000
  frame_stack: 2
  relative: {origin: agent_pos, action_limit: 64, observations: [environment_state], frame_differences: true}
  normalize_observations: true
  num_eval_envs: 50
  val_every: 0
  val_episodes: 50
  test_episodes: 100
  info_metrics: {score: max, success: max}
