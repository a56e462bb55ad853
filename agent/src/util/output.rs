//! The two formats of output and of the log.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Output {
    Text,
    Json,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a format; write text or json")]
pub struct BadFormat(String);

impl std::str::FromStr for Output {
    type Err = BadFormat;

    fn from_str(text: &str) -> Result<Self, BadFormat> {
        ValueEnum::from_str(text, true).map_err(|_| BadFormat(text.to_owned()))
    }
}
