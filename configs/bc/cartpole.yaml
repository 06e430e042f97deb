# Behaviour cloning, tested on CartPole-v1. Needs --data.demonstrations.
model: BC
data:
  eval_env: CartPole-v1
  total_steps: 3000
  num_eval_envs: 10
  val_every: 1000
