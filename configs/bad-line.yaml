# A call to the demo agent that fails under four conditions, of which one matters.
#
#   uv run rig run configs/bad-line.yaml
#   uv run rig shrink last six-turns
#   uv run rig stress configs/bad-line.yaml --only one-turn
agent:
  url: ws://127.0.0.1:7860/ws
  greeting: required
  command: python -m rig.demo.agent --host 127.0.0.1 --port 7860
end_of_turn_ms: 800
stubs:
  tools:
    place_order: {response: {order_id: A17}}
scenarios:
  - id: six-turns
    noise: {background: car, snr_db: 25, gain_db: -3, packet_loss: 0.01}
    faults: {place_order: {fail_first: 2}}
    turns:
      - say: Hello there.
      - say: I'll have a cheeseburger.
      - say: No wait, make it two.
      - say: And some onion rings.
      - say: That's all, thanks.
        expect: [{says: your total is}]
      - say: Okay.

  - id: one-turn
    reply_timeout_ms: 4000
    turns:
      - say: I'll have a cheeseburger.
        expect: [{says: one cheeseburger}]
