# How long should the demo agent wait before it answers? uv run rig sweep configs/end-of-speech.yaml
name: end-of-speech
seed: 7
agent:
  name: burger-bot
  transport: twilio
  url: ws://127.0.0.1:${DEMO_PORT:-7860}/ws
  greeting: required
  command: python -m rig.demo.agent --host 127.0.0.1 --port ${DEMO_PORT:-7860}
sweep:
  parameters:
    end_of_speech_ms: [500, 1800, 2800]
profiles:
  patient:
    env: {DEMO_END_OF_SPEECH_MS: 2800}
limits: {pause_ms: 3000}    # a pause this long is still the caller's turn
severities: {talked_over: fail}
scenarios:
  - id: fluent
    turns:
      - say: I would like a cheeseburger and some onion rings, please.
        expect: &whole-order [{says_all: [cheeseburger, onion rings]}]
  - id: hesitates
    noise: {pause_ms: 1500}
    turns:
      - say: I would like a cheeseburger and some onion rings, please.
        expect: *whole-order
  - id: thinks-it-over
    noise: {pause_ms: 2500}
    turns:
      - say: I would like a cheeseburger and some onion rings, please.
        expect: *whole-order
