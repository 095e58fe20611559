//! The rules by which GGUF's byte-level vocabularies cut text into words.

/// How a BPE vocabulary cuts text into words. GGUF stores only its name, in `tokenizer.ggml.pre`.
pub(super) struct WordRule {
    pub names: &'static [&'static str],
    /// Applied in turn. These are the patterns of the families' own `tokenizer.json` files.
    pub patterns: &'static [&'static str],
    /// A word that is a token is taken whole, even if no merges lead to it.
    pub whole_words: bool,
    /// The default for `tokenizer.ggml.add_bos_token`.
    pub add_bos: bool,
}

pub(super) const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN2_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const QWEN35_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const GPT4O_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const SEED_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1}",
    r"| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+"
);
const BLOOM_WORDS: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";

/// The rule that llama.cpp uses for a file that names none.
pub(super) const GUESS: &str = "default";

pub(super) const WORD_RULES: &[WordRule] = &[
    WordRule {
        names: &[
            "gpt-2",
            "phi-2",
            "gigachat",
            "a.x-4.0",
            "mellum",
            "exaone4",
            "mpt",
            "olmo",
            "jais",
            "trillion",
            "granite-docling",
        ],
        patterns: &[GPT2_WORDS],
        whole_words: false,
        add_bos: false,
    },
    WordRule {
        names: &["smollm", "refact", "starcoder", "command-r", "codeshell", "exaone", "minerva-7b"],
        patterns: &[r"\p{N}", GPT2_WORDS],
        whole_words: false,
        add_bos: false,
    },
    WordRule {
        names: &["llama-bpe", "llama3", "llama-v3", "pixtral", "falcon3", "falcon-h1", "midm-2.0", "lfm2"],
        patterns: &[LLAMA3_WORDS],
        whole_words: true,
        add_bos: true,
    },
    WordRule {
        names: &["smaug-bpe", "dbrx", "glm4", "chatglm-bpe"],
        patterns: &[LLAMA3_WORDS],
        whole_words: false,
        add_bos: false,
    },
    WordRule { names: &["tekken"], patterns: &[TEKKEN_WORDS], whole_words: true, add_bos: true },
    WordRule {
        names: &["gpt-4o", "llama4", "kanana2", "minimax-m2"],
        patterns: &[GPT4O_WORDS],
        whole_words: true,
        add_bos: false,
    },
    WordRule {
        names: &[
            "qwen2",
            "deepseek-r1-qwen",
            "kormo",
            "megrez",
            "stablelm2",
            "hunyuan",
            "solar-open",
            "grok-2",
        ],
        patterns: &[QWEN2_WORDS],
        whole_words: false,
        add_bos: false,
    },
    WordRule { names: &["qwen35"], patterns: &[QWEN35_WORDS], whole_words: false, add_bos: false },
    WordRule {
        names: &["deepseek-coder"],
        patterns: &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\u{D7FF}]+", r"\p{N}"],
        whole_words: false,
        add_bos: false,
    },
    WordRule {
        names: &["bloom", "poro-chat", "gpt3-finnish"],
        patterns: &[BLOOM_WORDS],
        whole_words: false,
        add_bos: false,
    },
    WordRule { names: &["viking"], patterns: &[BLOOM_WORDS, r"\p{N}"], whole_words: false, add_bos: false },
    WordRule { names: &["seed-coder"], patterns: &[SEED_WORDS], whole_words: false, add_bos: false },
    WordRule {
        names: &[GUESS],
        patterns: &[r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]"],
        whole_words: false,
        add_bos: false,
    },
];
