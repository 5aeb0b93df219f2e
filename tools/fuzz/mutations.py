"""Small random changes to bytes, source text, JSON and protobuf messages."""

import re

INTEGERS = [0, 1, -1, 2, -2, 3, 4, 5, 7, 8, 16, 64, 255, 1000, 10**6, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1]
FLOATS = [0.0, -0.0, 0.5, -1.5, 1e-40, 1e30, 1e300, float("inf"), float("-inf"), float("nan")]
TEXTS = ["", " ", "x", "N", "../x", "/", "\0", "é模", "\u202e", "a" * 300, "graphc.x", "lr", "loss", "x.next", "%s{}"]
TOKEN = re.compile(r'"[^"\n]*"|%?\w+(?:\.\d+)?|\|>|->|[:=<>!+*/-]=|\*\*|\s+|.')


def integer(rng):
    return rng.choice(INTEGERS[: rng.choice([8, 12, len(INTEGERS)])])


def times(rng):
    return range(rng.choice([1, 1, 1, 2, 3, 6]))


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in times(rng):
        at, count = rng.randrange(min(len(data), rng.choice([16, 256, len(data)])) + 1), rng.choice([1, 1, 2, 4, 8, 64])
        match rng.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + count]
            case 2:
                data[at:at] = data[rng.randrange(len(data) + 1) :][:count]
            case 3:
                data[at : at + 4] = (integer(rng) % 2**32).to_bytes(4, rng.choice(["little", "big"]))
            case _:
                data[at : at + count] = rng.randbytes(count)
    return bytes(data)


def mutate_text(rng, text, others):
    """Most changes swap a token for one of its kind, so that the text still parses."""
    tokens, foreign = TOKEN.findall(text) or [""], TOKEN.findall(rng.choice(others))
    for _ in times(rng):
        at = rng.choice([i for i, token in enumerate(tokens) if token.strip(" ,()")] or [0])
        token, kind = tokens[at], rng.randrange(12)
        if kind < 7 and token[:1].isdigit():
            tokens[at] = rng.choice(
                [str(integer(rng)), str(integer(rng)), str(rng.choice(FLOATS)), "9" * 30, "N", "[]"]
            )
        elif kind < 7:
            alike = [t for t in rng.choice([tokens, foreign]) if t[:1].isalpha() == token[:1].isalpha() and t.strip()]
            tokens[at] = rng.choice([t for t in alike if (t[0] == "%") == token.startswith("%")] or [""])
        elif kind == 7:
            tokens[at] = ""
        elif kind == 8:
            tokens[at] += "".join(foreign[rng.randrange(len(foreign)) :][: rng.randrange(12)])
        elif kind == 9:
            tokens[at] = rng.choice([*TEXTS, '"\\ud800"', "“", "\u00a0", "\\", "²", "٣", "\f", "\u2028", "'", "{"])
        elif kind == 10:
            depth, (left, right) = rng.choice([1, 2, 90, 3000]), rng.choice(["()", "[]", ("-", ""), ("", token)])
            tokens[at] = left * depth + token + right * depth
        else:
            lines = "".join(tokens).split("\n")
            lines.insert(rng.randrange(len(lines)), rng.choice(rng.choice([lines, "".join(foreign).split("\n")])))
            tokens = TOKEN.findall("\n".join(lines))
    return "".join(tokens)


def mutate_json(rng, value):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        value = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.1:
            del value[key]
        else:
            value[key] = mutate_json(rng, value[key])
        return value
    if type(value) is int and rng.random() < 0.6:
        return rng.choice([integer(rng), value + rng.choice([-64, -1, 1, 64]), value * 2])
    return rng.choice([None, True, [], {}, [value], 10**400, integer(rng), rng.choice(FLOATS), rng.choice(TEXTS)])


def mutate_message(rng, root, words):
    """Change one field of one of the messages inside `root`."""
    messages = [root]
    for message in messages:
        for field, value in message.ListFields():
            if field.message_type:
                messages += [value] if hasattr(value, "ListFields") else value
    kind = rng.choice(sorted({message.DESCRIPTOR.name for message in messages}))
    message = rng.choice([message for message in messages if kind == message.DESCRIPTOR.name])
    present = [field for field, _ in message.ListFields()]
    field = rng.choice(present if present and rng.random() < 0.85 else list(message.DESCRIPTOR.fields))
    old = getattr(message, field.name)

    def scalar(old):
        if field.enum_type:
            return rng.choice(field.enum_type.values).number
        if field.type == field.TYPE_STRING:
            return rng.choice(rng.choice([words, words, TEXTS]))
        if field.type == field.TYPE_BYTES:
            return mutate_bytes(rng, old or b"")
        if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
            return rng.choice(FLOATS)
        return integer(rng) if field.type == field.TYPE_INT64 else rng.randrange(30)

    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif not hasattr(old, "extend"):
        old.SetInParent() if field.message_type else setattr(message, field.name, scalar(old))
    elif old and rng.random() < 0.2:
        del old[rng.randrange(len(old))]
    elif field.message_type:
        old.extend([rng.choice(old)]) if old else old.add()
    elif old and rng.random() < 0.8:
        old[rng.randrange(len(old))] = scalar(old[0])
    else:
        old.append(scalar(None))
