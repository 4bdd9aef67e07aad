agent: {url: "ws://127.0.0.1:1/ws"}
seed: 11
expect: [{latency_p95_ms: 1500}]
stubs:
  tools:
    place_order: {response: {order_id: A17}, latency_ms: [100, 900], error_rate: 0.5}
sweep:
  strategy: random
  points: 4
  model: [small, medium, large]
  parameters: {temperature: [0, 0.3, 0.6, 0.9]}
load: {rate: 2, ramp_s: 4, hold_s: 4}
scenarios:
  - id: text
    noise: {text: 0.9, meaning: true}
    turns:
      - say: I would like fifty large fries and a cheeseburger with no onions, please.
      - say: Make that 25 burgers and two small drinks for the whole team today.
  - id: line
    noise: {packet_loss: 0.1, jitter_ms: 60, stall_rate: 0.9, reverb_ms: 300, sound: cough, pause_ms: 400}
    turns: [{audio: caller.flac}, {audio: caller.flac}]
  - {id: street, noise: {background: street, snr_db: 0}, turns: [{audio: caller.flac}]}
  - {id: car, noise: {background: car, snr_db: 0, sound: door}, turns: [{audio: caller.flac}]}
