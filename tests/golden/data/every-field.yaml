# Between them, these scenarios set every field that a scenario had in version 0.3.0.
agent: {url: "ws://127.0.0.1:1/ws"}
llm: {base_url: "http://127.0.0.1:1/v1", model: judge}
contexts:
  lunch: {store: north, menu: lunch, daypart: noon, start_time: "2027-01-05T12:00:00Z"}
matchers:
  polite: {says: please}
stubs:
  tools:
    find_item: {response: {found: true}}
    place_order: {response: {order_id: A17}}
scenarios:
  - id: scripted
    description: Every setting of a scripted call.
    known_failure: It is a fixture.
    source: {ticket: T-1}
    language: en-US
    from: "+14155550123"
    to: "+14155550199"
    context: [lunch, {member: gold}]
    tags: [smoke]
    forbidden: [guaranteed refund]
    severities: {cut_off: fail}
    limits:
      {stop_ms: 901, pause_ms: 902, hole_ms: 103, silence_ms: 4004, idle_ms: 2005, hang_up_ms: 9006,
       slowdown_ms: 407, loop_likeness: 0.8}
    max_turns: 12
    max_call_ms: 90000
    faults:
      place_order: {latency_ms: [10, 20], error_rate: 0.25, error_status: 503, error_kind: reset, fail_first: 1}
    seed: 7
    repeat: 3
    min_pass: 2
    first_repeat: 1
    before_call: hooks.py:prepare
    after_call: hooks.py:reset
    voice: en_US-john-medium
    speed: 1.1
    end_of_turn_ms: 1200
    filler_wait_ms: 3000
    reply_timeout_ms: 7000
    max_reply_ms: 60000
    noise:
      preset: bad-wifi
      text: 0.2
      meaning: true
      words: {fillers: [well], sound_alikes: {fries: [flies]}, negations: [never]}
      background: cafe
      snr_db: 14
      gain_db: -2
      clip_db: -1
      reverb_ms: 200
      telephone_band: true
      codec: gsm
      packet_loss: 0.02
      loss_burst: 4
      jitter_ms: 30
      stall_rate: 0.05
      stall_ms: 300
      sound: cough
      sound_at_ms: 100
      echo_db: -20
      echo_delay_ms: 120
      pause_ms: 500
    turns:
      - say: A cheeseburger, please.
        beep: true
        wait_ms: 250
        reply: optional
        example_response: Anything else?
        voice: en_US-ljspeech-medium
        speed: 0.9
        noise: {snr_db: 9}
        end_of_turn_ms: 1100
        filler_wait_ms: 2900
        reply_timeout_ms: 6900
        max_reply_ms: 59000
        expect: [{says: anything else}]
      - {audio: caller.flac, interrupt_after_ms: 800}
      - {sound: door, backchannel_after_ms: 600}
      - {dtmf: "12#", interrupt_tool_after_ms: 100}
      - {silence_ms: 1500}
    expect:
      - polite
      - {says: total, says_any: [one, two], says_all: [three, four], never_says: sorry}
      - {matches: 'A\d+', never_matches: 'B\d+'}
      - {latency_p50_ms: 501, latency_p90_ms: 902, latency_p95_ms: 953, latency_p99_ms: 994, latency_max_ms: 1005}
      - {barge_in_stop_ms: 406, answer_latency_max_ms: 2007, greeting_ms: 1008, dead_air_ms: 3009}
      - {call_length_ms: 80010, tool_latency_p95_ms: 2011, tool_latency_max_ms: 2512, tool_dead_air_ms: 1513}
      - calls_tool: {name: place_order, arguments: {note: {$matches: 'no \w+'}}, times: 1, after: find_item}
      - calls_tool: {name: find_item, at_least: 1, at_most: 3}
      - calls_tool: {sequence: [find_item, {name: place_order, arguments: {rush: true}}]}
      - never_calls_tool: {name: place_order, arguments: {quantity: 99}}
      - order:
          items:
            - item: cheeseburger
              quantity: 2
              fields: {size: large}
              modifiers: [{name: onion, action: extra, quantity: 2, group: toppings, modifiers: [grilled]}]
          tool: place_order
          all_calls: true
          path: items
          modifiers_in: [options]
          ignore: [price]
      - order: {items: [fries], state: cart}
      - order: {items: [cola], url: "http://127.0.0.1:1/cart", headers: {Accept: text/json}, wait_ms: 10, timeout_ms: 900}
      - {state: {cart: {$present: true}}, python: "hooks.py:check", no_finding: cut_off}
      - {hangs_up: true, transfers: true, transfers_to: "+14155550100"}
      - {answer: It costs nine dollars., never_repeat: It is free., behaviour: refuse}
      - {judge: The agent was brief., judge_not: The agent argued.}
  - id: matrix
    matrix:
      {voice: [en_US-john-medium], speed: [1.2], seed: [1, 2], noise: [car-handsfree], text: [0.1], meaning: [true],
       background: [tv], snr_db: [10], gain_db: [-1], clip_db: [-3], reverb_ms: [90], telephone_band: [true],
       codec: [pcma], packet_loss: [0.01], loss_burst: [3], jitter_ms: [20], stall_rate: [0.02], stall_ms: [200],
       sound: [door], sound_at_ms: [50], echo_db: [-28], echo_delay_ms: [140], pause_ms: [300]}
    turns: [{say: Hello.}]
  - id: persona
    persona:
      {goal: Order lunch., type: busy, outcome: callback, difficulty: 3, facts: {name: Novak}, gender: female}
    generated: {prompt: 0123456789abcdef, persona: fedcba9876543210}
  - id: answers
    answers: [{when: [which drink], say: A cola.}, {when: [press], dtmf: "1", hang_up: true}]
  - id: replay-audio
    replay: {audio: caller.flac, caller_channel: right, timing: original}
  - id: replay-call
    replay: {call: call-4711, tools: recorded}
    timing: original
  - id: draft
    draft: [missing-matcher]
    turns: [{say: Hello.}]
    expect: [missing-matcher]
