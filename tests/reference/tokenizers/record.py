"""Makes tiny tokenizers with transformers, and records what they give. Run it in this folder."""

import json
import pathlib

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXTS = [
    "The baker repaired the door in 1889, didn't he?",
    "  Two  spaces,\ta tab\nand a line. ",
    "Café Müller: Οδός, Москва, 東京は首都です。 한글",
    "مرحبا بالعالم नमस्ते สวัสดี 🧿🧿 a🧿b",
    "ﬁne ＡＢＣ Cafe\u0301",
    "It is <mask>.",
    "The <e1>COVID19 door</e1> in New  York or new york",
    "the",
]
PAIRS = [(a, b, n) for a in (0, 2, 7) for b in (0, 1, 6) for n in (9, 10, 40)]
CORPUS = pathlib.Path("../micro/corpus.txt").read_text().splitlines() + TEXTS[:3]
WORDS = pathlib.Path("../micro/vocab.txt").read_text().splitlines()
ANGLED = ["<s>", "<pad>", "</s>", "<unk>"]
MASK = tokenizers.AddedToken("<mask>", lstrip=True, special=True)


def byte_level(special):
    engine = tokenizers.Tokenizer(models.BPE())
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=380, special_tokens=special, initial_alphabet=alphabet)
    engine.train_from_iterator(CORPUS, trainer)
    return engine


def general(engine, single, pair, **roles):
    frame = [(roles[role], engine.token_to_id(roles[role])) for role in ("cls", "sep")]
    engine.post_processor = processors.TemplateProcessing(single, pair, frame)
    named = {f"{role}_token": token for role, token in roles.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=engine, **named)


def roberta():
    model = json.loads(byte_level(ANGLED).to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    return transformers.RobertaTokenizer(model["vocab"], merges, mask_token=MASK)


def modern():
    engine = byte_level([])
    engine.normalizer = normalizers.NFC()
    engine.add_tokens(["  "])
    roles = {role: f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad")}
    engine.add_special_tokens([*roles.values(), MASK])
    return general(engine, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", mask=MASK, **roles)


def unigram():
    engine = tokenizers.Tokenizer(models.Unigram())
    engine.normalizer, engine.decoder = normalizers.NFKC(), decoders.Metaspace()
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    engine.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = trainers.UnigramTrainer(vocab_size=200, special_tokens=ANGLED, unk_token="<unk>")
    engine.train_from_iterator(CORPUS, trainer)
    roles = dict(zip(("cls", "pad", "sep", "unk"), ANGLED, strict=True))
    return general(engine, "<s> $A </s>", "<s> $A </s> </s> $B </s>", mask=MASK, **roles)


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def mpnet():
    return transformers.MPNetTokenizer(numbered([*ANGLED, *WORDS, "<mask>"]))


def added():
    tokenizer = transformers.BertTokenizer(numbered(WORDS), truncation_side="left")
    tokenizer.add_tokens(["covid", "New York"])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<e1>", "</e1>"]})
    return tokenizer


if __name__ == "__main__":
    recorded = {"texts": TEXTS, "pairs": PAIRS}
    for make in (roberta, modern, unigram, mpnet, added):
        make().save_pretrained(name := make.__name__)
        path = pathlib.Path(name, "tokenizer.json")
        path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False) + "\n")
        own = transformers.AutoTokenizer.from_pretrained(name)
        spaced = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
        plain = own(TEXTS, add_special_tokens=False, return_offsets_mapping=True)
        cut = {"truncation": True, "padding": "max_length", "return_token_type_ids": True}
        rows = [own(TEXTS[a], TEXTS[b], max_length=n, **cut) for a, b, n in PAIRS]
        words = spaced(TEXTS[2].split(), is_split_into_words=True, add_special_tokens=False)
        recorded[name] = {
            "ids": plain["input_ids"],
            "offsets": plain["offset_mapping"],
            "short": own(TEXTS, max_length=8, **cut)["input_ids"],
            "pairs": [[row["input_ids"], row["token_type_ids"]] for row in rows],
            "words": words["input_ids"],
        }
    pathlib.Path("expected.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
