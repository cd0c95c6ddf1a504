"""The messages that bench.speculation sends."""

PASSAGE = (
    "The harbour town woke slowly on the morning of the regatta. Fishermen who had been out since "
    "three were already hosing down their decks, and the baker on Quay Street had propped her door "
    "open with a sack of flour. By eight the first visitors were climbing down from the coast "
    "train with folding chairs under their arms. They found the best places along the sea wall "
    "taken by children, who had slept there in blankets and would not move for anyone. The wind "
    "came from the south-west, steady but light, and the older skippers shook their heads and said "
    "that it would die before noon. Nobody believed them. At ten the mayor fired a small brass "
    "cannon, the gulls rose from every roof at once, and forty boats leaned together toward the "
    "red buoy at the mouth of the bay. For an hour the race was close. Then the sails began to "
    "sag, one after another, until the whole fleet lay still on water as flat as a plate. The "
    "winner, a retired teacher named Margaret Olsen, drifted over the line backwards at a quarter "
    "past four, eating a sandwich."
)

LETTER = (
    "Dear Mr Patel,\n\ni am writing to you about the order what we placed on 3 March. the boxes "
    "has arrived yesterday but two of them was damaged and one is missing. we was told that "
    "delivery would take five days, and it took almost three weeks. please can you sends us "
    "replacements as soon as possible, or else give us our money back. i have attach photos of the "
    "damage to this letter.\n\nYours sincerely,\nAnna Berg"
)

QUOTE = f"Repeat the following text exactly, word for word.\n\n{PASSAGE}"
EDIT = f"Correct the grammar and spelling of this letter.\n\n{LETTER}"

TOPICS = [
    "how bees find flowers",
    "why the sky is blue",
    "the fall of the Roman empire",
    "how a bicycle stays upright",
    "what causes inflation",
    "how vaccines work",
    "the life of a star",
    "how bread rises",
    "why languages change",
    "how tides come about",
    "the invention of printing",
    "how a compiler works",
    "why we sleep",
    "how glaciers shape valleys",
    "the origins of jazz",
    "how a jury reaches a verdict",
]
FREE = [f"Write an essay on {topic}." for topic in TOPICS]
