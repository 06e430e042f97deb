# A2C on CartPole-v1.
model:
  class_path: A2C
data:
  env: CartPole-v1
  num_envs: 8
  total_steps: 5e5
