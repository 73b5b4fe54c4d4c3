//! How a mark is spelt in OpenStack: at the end of a description, since no create call takes tags.

use fairlead_proto::internal::Mark;

const OPENING: &str = "[fairlead:";
/// Of any name or description.
const LIMIT: usize = 255;

pub(super) fn spell(Mark { installation, project, owner, slot, attempt }: &Mark) -> String {
    format!("{installation}/{project}/{owner}/{slot}/{attempt}")
}

pub(super) fn read(text: &str) -> Option<Mark> {
    let (text, attempt) = text.rsplit_once('/')?;
    let mut parts = text.splitn(4, '/').map(str::to_owned);
    let (installation, project, owner, slot) = (parts.next()?, parts.next()?, parts.next()?, parts.next()?);
    Some(Mark { installation, project, owner, slot, attempt: attempt.parse().ok()? })
}

/// Cuts the text if both do not fit.
pub(super) fn join(text: &str, mark: Option<&Mark>) -> String {
    let Some(mark) = mark.map(|mark| format!("{OPENING}{}]", spell(mark))) else { return text.to_owned() };
    let text = &text[..text.floor_char_boundary(LIMIT.saturating_sub(mark.len() + 1))];
    if text.is_empty() { mark } else { format!("{text} {mark}") }
}

/// Only the end counts, so a user's text cannot pass for the mark that follows it.
pub(super) fn split(text: &str) -> (String, Option<Mark>) {
    let marked = text.strip_suffix(']').and_then(|it| it.rsplit_once(OPENING));
    match marked.and_then(|(text, mark)| Some((text, read(mark)?))) {
        Some((text, mark)) => (text.strip_suffix(' ').unwrap_or(text).to_owned(), Some(mark)),
        None => (text.to_owned(), None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_comes_back_with_the_true_mark() {
        let [installation, project, owner, slot] = ["i", "p", "o", "port-0"].map(str::to_owned);
        let mark = Mark { installation, project, owner, slot, attempt: 7 };
        for text in ["", "plain port", "[fairlead:a/b/c/d/1]", "[fairlead:"] {
            assert_eq!(split(&join(text, Some(&mark))), (text.to_owned(), Some(mark.clone())));
        }
        assert_eq!(split("a user's [own]"), ("a user's [own]".to_owned(), None));
        assert_eq!(split(&join(&"é".repeat(200), Some(&mark))).1, Some(mark));
    }
}
