# What every transport must do, against the demo agent: `python -m rig.demo.agent --port 7860`.
# Only `transport` and `url` change from one wire to the next.
agent:
  transport: ${TRANSPORT:-twilio}
  url: ${AGENT_URL:-ws://127.0.0.1:7860/ws}
  greeting: required
end_of_turn_ms: 900
expect:
  - says: what can I get # a short hole in the audio turns "get you" into "get to you"
scenarios:
  - id: agent-hangs-up
    turns:
      - say: What's on the menu?
      - say: I'll have onion rings.
        interrupt_after_ms: 800
        expect: [{says: onion rings}, {barge_in_stop_ms: 1500}]
      - say: Goodbye.
        expect: [{says: thanks for calling}, {hangs_up: true}]
    expect: [{latency_p50_ms: 3000}]
  - id: caller-hangs-up
    turns: []
    expect: [{hangs_up: false}]
  - id: keypad
    turns:
      - dtmf: "42#"
        expect: [{says: you entered 4 2}]
