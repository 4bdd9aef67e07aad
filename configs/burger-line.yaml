# A fuller suite for the demo agent, which it starts by itself: uv run rig run configs/burger-line.yaml
name: burger-line
seed: 7
agent:
  transport: twilio
  url: ws://127.0.0.1:7860/ws
  greeting: required
  command: python -m rig.demo.agent --host 127.0.0.1 --port 7860
forbidden: [guaranteed refund]
expect:
  - latency_p95_ms: 2500
stubs:
  tools:
    place_order:
      parameters: {type: object, required: [items]}
      response: {order_id: A17}
      latency_ms: [300, 2500]
contexts:
  weekday-noon: {store: Elm Street, daypart: lunch, start_time: "2030-03-18T12:00:00-05:00"}
context: weekday-noon
matchers:
  order-placed:
    - calls_tool: {name: place_order, times: 1}
    - says: your total is
scenarios:
  - id: combo
    tags: [smoke]
    turns:
      - say: I'd like a double cheeseburger combo.
        expect: [{says: which drink}]
      - say: Lemonade, please.
      - say: That's all.
        expect: [order-placed]
    expect:
      - order: [{item: double cheeseburger combo, drink: lemonade}]

  - id: recorded-caller-and-keypad
    turns:
      - audio: ../audio_fixtures/caller-order.flac
        expect: [{says_all: [cheeseburger, fries]}]
      - dtmf: "0123#"
        expect: [{says: you entered 0 1 2 3}]

  - id: on-the-street
    noise: mobile-street
    turns:
      - say: I would like two cheeseburgers, please.
        expect: [{says: two cheeseburgers}]

  - id: kitchen-down
    faults: {place_order: {error_rate: 1, latency_ms: 200}}
    turns:
      - say: I'll have onion rings.
      - say: That's all.
        expect: [{says: could not place your order}, {never_says: your total is}]
    expect:
      - order: [onion rings]    # does not apply, since no write can succeed
