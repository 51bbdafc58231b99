//! Normalises a short answer before it is compared, as HotpotQA does.

/// Splits `text` into lower-case words, without punctuation or articles.
pub fn normalized_words(text: &str) -> Vec<String> {
    let bare = text.to_lowercase().replace(|c: char| c.is_ascii_punctuation(), "");
    let words: Vec<&str> = bare.split_whitespace().collect();
    // An article that stands alone is the answer, as `A` is to a multiple-choice question.
    let is_kept = |word: &&&str| words.len() == 1 || !["a", "an", "the"].contains(word);
    words.iter().filter(is_kept).map(|word| (*word).to_owned()).collect()
}
