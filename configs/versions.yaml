# Two versions of the demo agent, as docs/compare.md takes them through run, compare and gate.
name: versions
seed: 7
agent:
  name: burger-bot
  transport: twilio
  url: ws://127.0.0.1:${DEMO_PORT:-7860}/ws
  greeting: required
  command: python -m rig.demo.agent --host 127.0.0.1 --port ${DEMO_PORT:-7860}
repeat: 5
expect:
  - latency_p95_ms: 4000
scenarios:
  - id: total
    turns:
      - say: I would like two cheeseburgers, please.
        expect: [{says: two cheeseburgers}]
      - say: That's all, thanks.
        expect: [{says: $12.50}]
  - id: combo
    turns:
      - say: I'd like a double cheeseburger combo.
        expect: [{says: which drink}]
