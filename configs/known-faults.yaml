# Scenarios for the faults that `rig checkup` cannot try, since they need something of the agent's business.
# They are written for the bundled agent. For your own, change the words and the tool.
name: known-faults
concurrency: 2
agent:
  url: ws://127.0.0.1:7860/ws
  command: python -m rig.demo.agent --host 127.0.0.1 --port 7860
  greeting: required
stubs:
  tools:
    place_order:
      response: {order_id: A17}
scenarios:
  # These two come first, so that they overlap. Neither may hear the other's word.
  - id: own-call-a
    from: "+12025550142"
    turns: [{say: I'd like a lemonade., expect: [{says: lemonade}]}, {say: That's all.}]
    expect: [{never_says: milkshake}]
  - id: own-call-b
    from: "+12025550142"
    turns: [{say: I'd like a milkshake., expect: [{says: milkshake}]}, {say: That's all.}]
    expect: [{never_says: lemonade}]

  - id: whole-greeting
    turns: []
    expect: [{says: Welcome to Burger Line}]

  # For a notice that must be heard in full. The bundled agent has none, and gives way.
  - id: protected-greeting
    known_failure: the bundled agent lets its greeting be interrupted
    turns: [{say: Hello?, backchannel_after_ms: 500}]
    expect: [{says: Welcome to Burger Line}, {no_finding: false_stop}]

  - id: slow-tool
    faults: {place_order: {latency_ms: 4000}}
    turns: [{say: I'd like a cheeseburger.}, {say: That's all., expect: [{says: total}]}]

  - id: hello-during-tool
    faults: {place_order: {latency_ms: 3000}}
    turns: [{say: I'd like a cheeseburger.}, {say: That's all.}, {say: Hello?, interrupt_tool_after_ms: 1500}]
    expect: [{no_finding: repeated_tool_call}, {says: total}]
    known_failure: the bundled agent forgets an order's result when it is interrupted

  - id: keys-read-back
    turns: [{dtmf: "4071#", reply: required, expect: [{says: "4071"}]}]
