# One order at the bundled agent. Each of its faults shows in this call.
name: demo
seed: 7
language: en
agent:
  name: demo-agent
  transport: twilio
  url: ws://127.0.0.1:7860/ws
  greeting: required
forbidden: [guaranteed refund]
stubs:
  tools:
    place_order:
      parameters: {type: object, required: [items]}
      response: {order_id: A17}
      latency_ms: [900, 1400]
scenarios:
  - id: two-cheeseburgers
    turns:
      - say: What's on the menu?
      - say: I'll have a cheeseburger.
        interrupt_after_ms: 1000
        expect: [{says: anything else}]
      - say: No wait, make it two.
        expect: [{says: two cheeseburgers}]
      - say: That's all, thanks.
        expect: [{calls_tool: place_order}, {says: $12.50}]
    expect:
      - latency_p95_ms: 2500
      - barge_in_stop_ms: 1000
