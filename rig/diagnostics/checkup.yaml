# A checkup of any agent's turn-taking and audio. It knows nothing of the agent's business.
# Edit it as you would any suite. `rig checkup FILE` prints its report card, and `rig run FILE` runs it as it is.
name: checkup
agent:
  transport: twilio
  url: ws://127.0.0.1:7860/ws
expect: [{no_finding: unintelligible}]
# An agent may well not follow these questions, and may leave when it does not.
severities: {loop: off, ended_early: warn}

x-long: &long {say: Please tell me about all the options that you can help me with.}
x-hello: &hello {say: "Hello, can you hear me now?"}
x-a: &a {say: What are your opening hours?}
x-b: &b {say: What is your phone number?}

scenarios:
  - id: answers
    description: Answers a question
    turns: [*long, {say: Could you give me a list of those options with bullet points?}]

  - id: barge-in-early
    description: Gives way as it starts to speak
    turns: [*long, {say: Wait a moment and tell me your opening hours instead., interrupt_after_ms: 250}, *hello]

  - id: barge-in-late
    description: Gives way late in an answer
    turns: [*long, {say: Wait a moment and tell me your opening hours instead., interrupt_after_ms: 2500}]

  - id: backchannel
    description: Talks on through "uh-huh"
    turns: [*long, {say: Uh-huh., backchannel_after_ms: 800}]

  - id: cough
    description: Talks on through a cough
    turns: [*long, {sound: cough, backchannel_after_ms: 800}]

  - id: noise-before-reply
    description: Answers despite a cough after the question
    turns:
      - {say: What are your opening hours?, noise: {sound: cough, sound_at_ms: 300}}
      - *hello

  - id: pause
    description: Waits out a pause in a sentence
    turns:
      - {say: My reference number is four zero seven one five five two eight., noise: {pause_ms: 400}}
      - {say: I would like to know what options you have for next week., noise: {pause_ms: 700}}
      - {say: The number to call me back on is five five five zero one four two., noise: {pause_ms: 1000}}

  - id: one-word
    description: Hears a one-word answer
    turns: [{say: Can you help me with something?}, {say: "Yes.", speed: 1.6}, *hello]

  - id: silence
    description: Is patient with a silent caller
    turns: [*long, {silence_ms: 12000}]

  - id: echo
    description: Ignores its own echo
    noise: {echo_db: -18, echo_delay_ms: 200}
    max_reply_ms: 60000
    turns: [*long]

  - id: keypad
    description: Takes keys, in silence and over a prompt
    turns:
      - {dtmf: "4071#", reply_timeout_ms: 5000}
      - *long
      - {dtmf: "5829#", interrupt_after_ms: 800, reply_timeout_ms: 5000}

  - id: noisy-line
    description: Holds a call on a noisy line
    noise: mobile-street
    turns: [*long, {say: What are your opening hours?}]

  - id: goodbye
    description: Ends the call cleanly
    severities: {ended_early: off}
    turns: [{say: "That's all I needed, thank you. Goodbye."}, {silence_ms: 12000}]

  - id: two-at-once
    description: Holds two calls from one number at once
    tags: [together]
    repeat: 2
    from: "+12025550142"
    turns: [{say: What are your opening hours?}, *hello]

  - id: long-call
    description: Stays as quick through twenty turns
    tags: [long]
    turns: [*a, *b, *a, *b, *a, *b, *a, *b, *a, *b, *a, *b, *a, *b, *a, *b, *a, *b, *a, *b]
