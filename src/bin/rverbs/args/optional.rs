//! `--inline` has an optional value, and the parser takes whatever word follows for that.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::{Parser, ValueEnum};

use super::command::{Command, Inline};

const FLAG: &str = "--inline";

impl Command {
    /// A word after `--inline` that is none of its values is the address, unless there is another.
    pub fn from_words(mut words: Vec<OsString>) -> Result<Self, clap::Error> {
        let as_typed = Self::try_parse_from(&words);
        let is_value = |word: &OsString| word.to_str().is_some_and(|word| Inline::from_str(word, true).is_ok());
        let bare = words.windows(2).position(|pair| pair[0] == FLAG && !is_value(&pair[1]));
        let Some(at) = bare.filter(|_| as_typed.is_err()) else { return as_typed };
        words[at] = format!("{FLAG}=always").into();
        match Self::try_parse_from(&words) {
            Err(error) if is_one_word_too_many(&error) => as_typed,
            parsed => parsed,
        }
    }
}

fn is_one_word_too_many(error: &clap::Error) -> bool {
    let is_flag = error.get(ContextKind::InvalidArg).is_some_and(|word| word.to_string().starts_with('-'));
    error.kind() == ErrorKind::UnknownArgument && !is_flag
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<(Inline, String), String> {
        match Command::from_words(line.split(' ').map(OsString::from).collect()) {
            Ok(Command::Lat(measure) | Command::Bw { measure, .. }) => {
                Ok((measure.message.inline, measure.address.to_string()))
            }
            other => Err(other.unwrap_err().to_string()),
        }
    }

    #[test]
    fn inline_takes_its_value_or_none_on_either_side_of_the_host() {
        for (words, inline) in [
            ("lat --inline node1", Inline::Always),
            ("bw --inline node1 -s 64", Inline::Always),
            ("lat node1 --inline", Inline::Always),
            ("lat --inline -s 8 node1", Inline::Always),
            ("lat --inline never node1", Inline::Never),
            ("lat --inline=never node1", Inline::Never),
            ("lat node1 --inline Auto", Inline::Auto),
        ] {
            assert_eq!(parse(&format!("rverbs {words}")), Ok((inline, "node1:18520".into())), "{words}");
        }
    }

    #[test]
    fn the_word_that_is_wrong_is_named() {
        for (words, cause) in [
            ("--inline alwys node1", "invalid value 'alwys' for '--inline"),
            ("node1 --inline alwys", "invalid value 'alwys' for '--inline"),
            ("--inline node1 --size 4x", "not a size"),
            ("--inline node1 --sise 4", "'--sise'"),
            ("--inline never", "<ADDRESS>"),
        ] {
            let error = parse(&format!("rverbs lat {words}")).unwrap_err();
            assert!(error.contains(cause), "{words}: {error}");
        }
    }
}
