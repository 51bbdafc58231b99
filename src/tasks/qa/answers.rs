//! HotpotQA's two measures of a short answer.

fn words(text: &str) -> Vec<String> {
    let bare = text.to_lowercase().replace(|c: char| c.is_ascii_punctuation(), "");
    let all = Vec::from_iter(bare.split_whitespace());
    // Alone, an article is the answer, as `A` is to a question with choices.
    let counts = |word: &&&str| all.len() == 1 || !["a", "an", "the"].contains(word);
    all.iter().filter(counts).map(|word| (*word).to_owned()).collect()
}

pub fn exact(answer: &str, gold: &str) -> f64 {
    f64::from(words(answer) == words(gold))
}

pub fn f1(answer: &str, gold: &str) -> f64 {
    let (answer, mut gold) = (words(answer), words(gold));
    let is_verdict = |words: &[String]| ["yes", "no", "noanswer"].contains(&&*words.join(" "));
    if answer != gold && (is_verdict(&answer) || is_verdict(&gold)) {
        return 0.0;
    }
    let lengths = answer.len() + gold.len();
    let shared = answer
        .iter()
        .filter_map(|word| Some(gold.swap_remove(gold.iter().position(|other| other == word)?)));
    2.0 * shared.count() as f64 / lengths.max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_articles_and_punctuation_do_not_count() {
        assert_eq!(exact("The  Eiffel Tower.", "eiffel tower"), 1.0);
        assert_eq!(exact("Eiffel", "eiffel tower"), 0.0);
        assert_eq!([exact("", "A"), exact("a.", "A"), f1("A", "A")], [0.0, 1.0, 1.0]);
    }

    #[test]
    fn overlap_counts_each_word_once_and_verdicts_get_no_part_marks() {
        assert_eq!(f1("red red fox", "red dog"), 0.4);
        assert_eq!(f1("yes it is", "yes"), 0.0);
        assert_eq!(f1("", ""), 0.0);
    }
}
