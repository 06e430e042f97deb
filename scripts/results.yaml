# The rows of docs/results.md, by table. A row's name is its preset, then `:LABEL` if that preset has several rows.
#   arguments: Added to `fit`. results.py supplies the files that are named in braces.
#   note: Stands after the preset's name.
#   scores: For each, a `metric` of test_episodes.csv, and the values that pick its episodes. By default the return.
#   published: The score to compare with, and a link that the page defines.

on-policy:
  a2c/cartpole:
    published: "500 after 500,000 ([Zoo])"
  ppo/cartpole:
    published: "500 after 100,000 ([Zoo])"
  ppo/cartpole-vector:
    published: "500 after 100,000 ([Zoo])"
  ppo/acrobot:
    published: "-73.5 after 1,000,000 ([Zoo]); -82.5 ([CleanRL])"
  ppo/pendulum:
    published: "-172.2 after 100,000 ([Zoo])"
  ppo/lunarlander:
    published: "242.1 after 1,000,000, on v2 ([Zoo])"
  ppo/minatar-breakout:
  ppo/minatar-breakout:long:
    arguments: --data.total_steps 1e7
    note: trained longer
    published: "28 after 10,000,000 ([gymnax])"
  ppo/platform:
  ppo/repeat-previous:
  ppo/repeat-previous:no-memory:
    arguments: --model.recurrent false
    note: with no memory

off-policy:
  dqn/cartpole:
    published: "500 after 50,000 ([Zoo])"
  dqn/acrobot:
    published: "-76.6 after 100,000 ([Zoo])"
  dqn/lunarlander:
    published: "154.4 after 100,000, on v2 ([Zoo])"
  dqn/minatar-breakout:
  sac/cartpole:
    published: "406 after 200,000 ([SLM Lab])"
  sac/acrobot:
    published: "-92.6 after 300,000 ([SLM Lab])"
  sac/pendulum:
    published: "-157.0 after 20,000 ([Zoo])"
  td3/pendulum:
    published: "-151.9 after 20,000 ([Zoo])"
  ddpg/pendulum:
    published: "-152.1 after 20,000 ([Zoo])"
  tqc/pendulum:
    published: "-151.3 after 20,000, on v0 (an earlier [Zoo])"
  sac/halfcheetah:
    published: "6,156 after 100,000, on v4 ([SimbaV2])"
  xqc/halfcheetah:
    published: "6,754 after 50,000, on v4 ([XQC])"

sparse-rewards:
  sac/fetchreach:
    published: "TQC's -1.66 after 20,000, on v1 ([Zoo])"
  sac/mountaincar:
    published: "94.7 after 50,000 ([Zoo])"

simulators:
  ppo/envpool-cartpole-balance:
    published: "918 after 2,000,000, on Playground's port ([SLM Lab])"
  distillation/envpool-cartpole-balance:
    arguments: --model.teacher {teacher}
  ppo/go1:

teams:
  wqmix/matrix-game:
  wqmix/predator-prey:
    published: "36.8 ([a rerun of the authors' code][WQMIX])"
  qmix/predator-prey:
  qmix/foraging:
    published: "1.00 after 2,000,000, on v1 ([EPyMARL])"
  qmix/simple-spread:
  ppo/simple-spread:

games:
  ppo/kuhn-poker:
    published: "0.041 ([NashPG])"
    scores: {Exploitability: &exploitability {metric: exploitability}}
  ppo/leduc-poker:
    published: "0.478 ([NashPG])"
    scores: {Exploitability: *exploitability}
  ppo/tictactoe:
    scores:
      Exploitability: *exploitability
      First seat's wins: &first {metric: wins, opponent: random, seat: player_0}
      Second seat's wins: &second {metric: wins, opponent: random, seat: player_1}
      Losses: {metric: losses, opponent: random}
  ppo/connect-four:
    scores: {First seat's wins: *first, Second seat's wins: *second}
  ppo/simple-tag:
    scores:
      Predators' return: {metric: return, opponent: random, seat: adversary}
      Prey's return: {metric: return, opponent: random, seat: agent}

logs:
  bc/cartpole:
    arguments: --data.demonstrations {experts}/gail/expert_cartpole.npz
    note: Stable Baselines' logs
  bc/cartpole:imitation:
    arguments: --data.demonstrations {experts}/imitation/cartpole_rollouts.npz
    note: imitation's logs
  bc/pendulum:
    arguments: --data.demonstrations {experts}/gail/expert_pendulum.npz
    note: Stable Baselines' logs
  bc/pendulum:imitation:
    arguments: --data.demonstrations {experts}/imitation/pendulum_rollouts.npz
    note: imitation's logs
  bc/pendulum:mixed:
    arguments: --data.demonstrations {mixed}
    note: mixed logs
  iql/pendulum:
    arguments: --data.demonstrations {mixed}
    note: mixed logs

robots:
  diffusion/pusht:
    published: "0.969 ([the authors' checkpoint][Diffusion Policy]), and 71% ([LeRobot])"
    <<: &pusht
      arguments: --data.demonstrations {pusht}/pusht_cchi_v7_replay.zarr
      scores: {Score: {metric: score}, Success: {metric: success}}
  diffusion/pusht-flow:
    <<: *pusht
  act/pusht:
    published: "44% ([a LeRobot user's][ACT])"
    <<: *pusht
  tdmpc/pusht:
    <<: *pusht
  diffusion/simxarm: &xarm
    arguments: --data.demonstrations {lifts}
    scores: {Success: {metric: success}}
  act/simxarm:
    <<: *xarm
  tdmpc/simxarm:
    <<: *xarm
  tdmpc2/pendulum:

dreamerv3:
  dreamerv3/cartpole:
  dreamerv3/dmc-cartpole-balance:
    published: "913 after as many frames ([TD-MPC2's runs][TD-MPC2])"
  dreamerv3/minatar-breakout:
