# Dialogues for bench_healthy.py, by source. A call plays the opening and two or three of the turns, in order.
#
# An utterance is text to synthesize, or depends on the dialogue's `speaker`:
#   a file in the recordings directory   START-END: its first and last audible millisecond (model-labelled)
#   an Asterisk voice                    prompt names, which are played consecutively
# SPEAKER@UTTERANCE overrides the speaker, and `other@` selects a second synthetic voice.
# A `reply` lists whole sentences. The last boundary, where a long pause may be inserted, never follows a question.
# `says` lists expected phrases. A dialogue without `split` is in both splits.

synthetic:
  - notice: This call may be recorded for quality and training purposes.
    menu: For billing, press two.
    greeting: Good morning, this is the Riverside Clinic. How can I help you?
    says: [how can I help]
    turns:
      - say: I would like to book an appointment.
        reply: [I can help you with that., "May I have your last name, please?"]
        says: [last name]
      - say: It's Kovic, K-O-V-I-C.
        reply: ["I have that spelled K, O, V, I, C.", "What is your date of birth?"]
        says: [date of birth]
        tag: read-back
      - say: March fifteenth, nineteen ninety.
        reply: ["Thank you, I have March fifteenth, nineteen ninety.", The doctor is free on Monday morning.]
        says: [Monday morning]
        tag: read-back
    transfer:
      say: Could I speak to a nurse?
      reply: [Please hold while I transfer you to a nurse., "other@Hello, this is the nurse. What seems to be the problem?"]
      says: [the problem]
  - notice: Calls are monitored and may be recorded.
    menu: For sales, press one. For support, stay on the line.
    greeting: Welcome to the help desk. What can I do for you today?
    says: [help desk]
    turns:
      - say: My internet is not working.
        reply: [I am sorry to hear that., "Is the light on the front green or red?"]
        says: [green or red]
      - say: It's red. What should I do?
        reply: [There is an outage in your area., We expect service to return this evening.]
        says: [this evening]
      - say: Please call me back on 555-0142.
        reply: ["That is five five five, zero one four two.", We will send you a message when it is fixed.]
        says: [send you a message]
        tag: read-back
    transfer:
      say: I want to change my contract.
      reply: [I will put you through to our sales team., "other@Good afternoon, you have reached sales. Which plan would you like?"]
      says: [good afternoon]
  - notice: Please note that we record our calls.
    greeting: Thank you for calling the Garden Hotel. How may I help?
    says: [thank you for calling]
    turns:
      - say: Do you have a room for Friday?
        reply: [We have a double room with a view of the river., Breakfast is included in the price.]
        says: [double room, breakfast is included]
      - say: Please book it for Smith, S-M-I-T-H.
        reply: ["I have booked it for Smith. That is S, M, I, T, H.", Your room will be ready in the afternoon.]
        says: [in the afternoon]
        tag: read-back
      - say: Can I bring my dog?
        reply: ["Yes, dogs are welcome here."]
        says: [welcome]
  - notice: This call is recorded for your security.
    menu: To report a lost card, press three.
    greeting: Hello, you have reached the order line. What do you need?
    turns:
      - say: Where is my order?
        reply: [Your package left our warehouse yesterday., It should arrive within three business days.]
        says: [yesterday, business days]
      - say: The order number is 48213.
        reply: ["I heard four eight two, one three.", "Is that correct?"]
        says: [is that correct]
        tag: read-back
      - say: Yes. Can I still return it?
        reply: [You can return most items within sixty days., Please keep the original box.]
        says: [original box]
    transfer:
      say: Let me talk to a manager.
      reply: [Stay on the line and I will connect you to a manager., "other@Hi, I am the manager on duty. How can I help?"]
      says: [how can I help]
  - notice: For quality assurance, your call may be recorded.
    greeting: Hi, this is the pharmacy on Main Street. What are you calling about?
    says: [Main Street]
    turns:
      - say: Is my prescription ready?
        reply: [Let me check that for you., "It is ready, and there is nothing to pay."]
        says: [nothing to pay]
      - say: When do you close?
        reply: [We are open until nine tonight., On the weekend we close a little earlier.]
        says: [weekend]
      - say: My zip code is 90417.
        reply: ["I have your zip code as nine zero four, one seven.", "Would you like us to deliver it?"]
        says: [would you like]
        tag: read-back

asterisk:
  - split: tuning
    speaker: en_US_f_Allison
    notice: conf-now-recording
    foreign-menu: es_MX_f_Allison@dir-multi9
    greeting: conf-getconfno
    says: [conference number]
    turns:
      - {say: It is 4071., reply: [conf-enteringno digits/4 digits/0 digits/7 digits/1, conf-getpin], says: [please enter], tag: read-back}
      - {say: Is anyone else there?, reply: [conf-onlyperson, conf-waitforleader], says: [only person, will begin]}
      - {say: Can we have more time?, reply: [conf-extended], says: [extended]}
    transfer:
      say: Please connect me to the bank.
      reply: [followme/pls-hold-while-try, harper_valley/02e41649e7c441fd.flac@4609-9469]
      says: [please hold, how can I help]
  - split: tuning
    speaker: en_US_f_Allison
    notice: conf-now-recording
    menu: dir-multi9
    greeting: dir-welcome agent-newlocation
    says: [directory]
    turns:
      - {say: I am looking for Robert Miller., reply: [dir-nomatch, check-number-dial-again], says: [check the number]}
      - {say: Can you forward my calls?, reply: [feature-not-avail-line], says: [not available]}
      - {say: Then call the front desk., reply: [all-circuits-busy-now, followme/sorry], says: [you are calling]}
  - split: held-out
    speaker: en_US_f_Allison
    notice: queue-youarenext
    foreign-menu: es_MX_f_Allison@vm-calldiffnum
    greeting: privacy-prompt
    says: [phone number]
    turns:
      - {say: It is 555-0142., reply: [privacy-incorrect, vm-pls-try-again], says: [not valid, try again]}
      - {say: "Try my name, K-O-V-I-C.", reply: [you-entered letters/k letters/o letters/v letters/i letters/c, queue-thankyou], says: [thank you], tag: read-back}
      - {say: Is anyone there to help me?, reply: [vm-nobodyavail, vm-whichbox], says: [take your call, leave a message]}
    transfer:
      say: Please connect me to the bank.
      reply: [transfer, harper_valley/03a17cc36d474151.flac@3920-8900]
      says: [please hold, how can I help]
  - split: held-out
    speaker: en_US_f_Allison
    foreign-menu: es_MX_f_Allison@vm-reachoper
    menu: vm-advopts
    greeting: vm-newpassword
    says: [new password]
    turns:
      - {say: Make it 4071., reply: [vm-passchanged, vm-tempgreetactive], says: [changed, currently active]}
      - {say: Please remove that greeting., reply: [vm-tempremoved], says: [has been removed]}
      - {say: Who left the last message?, reply: [vm-nonumber, vm-savefolder], says: [this message]}
      - {say: Save it with my work messages., reply: [vm-msgsaved, vm-nomore], says: [has been saved, no more messages]}
  - split: held-out
    speaker: en_US_f_Allison
    notice: queue-periodic-announce
    foreign-menu: es_MX_f_Allison@vm-leavemsg
    greeting: queue-thankyou vm-enter-num-to-call
    says: [enter the number]
    turns:
      - {say: Call 555-0199., reply: [ss-noservice], says: [check the number]}
      - {say: "Look up Smith, S-M-I-T-H.", reply: [you-entered letters/s letters/m letters/i letters/t letters/h, privacy-unident], says: [trying to reach], tag: read-back}
      - {say: Then forward my message to her., reply: [vm-msgforwarded, vm-marked-urgent], says: [your message, urgent]}
    transfer:
      say: Get me someone at the bank.
      reply: [vm-dialout, harper_valley/3a20358e1bfc4a17.flac@3419-7999]
      says: [please wait, how can I help]

harper:
  - split: tuning
    speaker: harper_valley/00d676d7058c49bb.flac
    greeting: 1690-6700
    says: [how can I help]
    turns:
      - {say: I would like to transfer some money., reply: [12990-14520, 15020-16730], says: [help you with that]}
      - {say: One hundred and thirty five dollars., reply: [22520-24500], says: [account]}
      - {say: From savings to checking., reply: [35690-44690], says: [anything else], tag: read-back}
      - {say: "No, thank you.", reply: [47590-49330], says: [great day]}
  - split: tuning
    speaker: harper_valley/010eaccb7a23436f.flac
    greeting: 1720-6160
    says: [how can I help]
    turns:
      - {say: I would like to schedule an appointment., reply: [15520-17470], says: [appointment]}
      - {say: Monday at eleven., reply: [36530-40580, 41420-43280], says: [Monday, anything else], tag: read-back}
      - {say: That is all I need for today., reply: [48920-50720], says: [great day]}
  - split: tuning
    speaker: harper_valley/02e41649e7c441fd.flac
    greeting: 4609-9469
    says: [how can I help]
    turns:
      - {say: I need a new checkbook., reply: [21519-24489], says: [your address]}
      - {say: One Main Street in Forest Ranch., reply: [69919-72829, 73519-75019], says: [home address, anything else]}
      - {say: That will be all., reply: [79279-80719], says: [great day]}
  - split: held-out
    speaker: harper_valley/03a17cc36d474151.flac
    greeting: 3920-8900
    says: [how can I help]
    turns:
      - {say: I would like to pay a bill., reply: [14790-16260, 16860-18090], says: [company name]}
      - {say: The company is Smart Electric., reply: [24580-25690, 26790-28590], says: [address], tag: read-back}
      - {say: The zip code is 41912., reply: [47490-50580], says: [zip code], tag: read-back}
      - {say: The bill is for $132., reply: [61820-66020, 66520-68740], says: [anything else], tag: read-back}
  - split: held-out
    speaker: harper_valley/3a20358e1bfc4a17.flac
    greeting: 3419-7999
    says: [how can I help]
    turns:
      - {say: Can you send me a new credit card?, reply: [21419-22409, 37259-42029], says: [credit card]}
      - {say: "No, that was everything.", reply: [47259-49179], says: [great day]}
  - split: held-out
    speaker: harper_valley/ff0296d00e5e4184.flac
    greeting: 5990-11320
    says: [how can I help]
    turns:
      - {say: What are your local branch hours?, reply: [24220-28000], says: [hours]}
      - {say: That is all I needed., reply: [50020-51640], says: [great day]}

# Each recording begins in the middle of its recording notice, so only the Spanish menu that follows is played.
production:
  - split: tuning
    speaker: production_agent/call-2.mp3
    foreign-menu: 2640-4510
    greeting: 5320-10710
    says: [thanks for calling]
    turns:
      - {say: "Yes, this is Maria.", reply: [18760-20080], says: [please provide]}
      - {say: "March fifteenth, nineteen ninety.", reply: [29260-33080, 33510-34550], says: [our records, today]}
      - {say: "It's spelled M-A-R-I-A.", reply: [63620-65560, 66000-67120], says: [help you with], tag: read-back}
  - split: tuning
    speaker: production_agent/call-3.mp3
    foreign-menu: 2670-4530
    greeting: 5280-10850
    says: [thanks for calling]
    turns:
      - {say: What about Saturday?, reply: [65540-68920, 69210-70650], says: [closed, anything else]}
      - {say: Is there an after-hours line?, reply: [83970-87550, 93060-97150], says: [leave a message]}
      - {say: That is all I needed., reply: [113900-115670], says: [great day]}
  - split: held-out
    speaker: production_agent/call-4.mp3
    foreign-menu: 2370-4240
    greeting: 5040-11210
    says: [thanks for calling]
    turns:
      - {say: What information do you need from me?, reply: [42320-44310], says: [I just need]}
      - {say: I would like to see a doctor., reply: [64950-65550, 65860-67720], says: [main reason]}
      - {say: It's ongoing knee pain., reply: [85990-92800], says: [as soon as possible]}
      - {say: It is not urgent., reply: [102250-106310], says: [would you like]}
      - {say: "Yes, a general visit.", reply: [116100-116780, 117220-121180], says: [first available]}
      - {say: I would prefer Doctor Ramirez., reply: [134290-137910, 138250-145810], says: [already have, team member]}
  - split: held-out
    speaker: production_agent/call-5.mp3
    foreign-menu: 2420-4280
    greeting: 5150-10630
    says: [thanks for calling]
    turns:
      - {say: "Yes, this is Maria.", reply: [22030-23860], says: [please provide]}
      - {say: "March, nineteen ninety.", reply: [33200-40200], says: [just to confirm, exact date], tag: read-back}
      - {say: I need a general check-up., reply: [55400-59080], says: [is that right]}
      - {say: Any day next week is fine., reply: [70490-74770], says: [anyone available]}
      - {say: Please book the first one., reply: [103330-105900, 106220-110610], says: [already have, different time]}
      - {say: I don't want to change it., reply: [122650-126040, 126390-128190], says: [current appointment, let me know]}
      - {say: That's good., reply: [140170-141160, 141770-142530], says: [all set, good day]}
