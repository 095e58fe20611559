//! Finds the tokens that end an answer. Files often declare only the end of a document, so, as in llama.cpp, the
//! rest are known by their spellings.

use tokenizers::AddedToken;

const TURN_ENDS: &[&str] = &[
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|end|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<｜end▁of▁sentence｜>",
];

/// Padding, and the marks that start another file or repository in the training data of code models.
const FILE_ENDS: &[&str] = &[
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
];

/// Whether a token ends an answer even if no key says so.
pub(super) fn is_known(spelling: &str) -> bool {
    TURN_ENDS.contains(&spelling)
}

/// The tokens that end an answer, in order, with the `declared` ones among them. Those that are known by their
/// spellings become control tokens, since converters sometimes write them as words.
pub(super) fn settle(
    pipeline: &mut tokenizers::Tokenizer,
    declared: impl Iterator<Item = u32>,
) -> tokenizers::Result<Vec<u32>> {
    let has = |spelling| pipeline.token_to_id(spelling).is_some();
    // In gpt-oss and Solar, `<|end|>` closes a section of the answer.
    let has_sections = (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
    let added = pipeline.get_added_vocabulary();
    // Where `</s>` is no control token, as in Qwen and Gemma, it is HTML's closing tag.
    let closing = (added.is_special_token("</s>") && !has("<|tool_response>")).then_some(&"</s>");
    let spellings = TURN_ENDS.iter().filter(|&&end| !(has_sections && end == "<|end|>"));
    let (mut ends, mut promoted): (Vec<_>, Vec<_>) = (declared.collect(), Vec::new());
    for &spelling in spellings.chain(FILE_ENDS).chain(closing) {
        let Some(id) = pipeline.token_to_id(spelling) else { continue };
        ends.push(id);
        match added.get_added_tokens_decoder().get(&id) {
            Some(token) if token.special => {}
            Some(token) => promoted.push(token.clone().special(true)),
            None => promoted.push(AddedToken::from(spelling, true)),
        }
    }
    if !promoted.is_empty() {
        pipeline.add_tokens(promoted)?;
    }
    ends.sort_unstable();
    ends.dedup();
    Ok(ends)
}
