//! `holdover why`, and what the argument of `why` or `wait` refers to.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use holdover_api::v1::WhyResponse;
use holdover_api::v1::why_request::Subject;
use holdover_api::{Client, Error, render};

use super::request::canonical;
use super::stdout::{self, json, screen, write_out};
use super::{Failure, Output, Result};
use crate::linux::accounts::user_name;
use crate::util::text::list;

const DEFAULT_HEIGHT: usize = 24;

pub async fn run(client: &Client, word: &str, all: bool, output: Output) -> Result {
    let (_, answer) = resolve(client, word, false).await?;
    if output == Output::Json {
        return write_out(json(&answer)? + "\n");
    }
    // One row is left for the prompt.
    let rows = if all { usize::MAX } else { stdout::height().unwrap_or(DEFAULT_HEIGHT) - 1 };
    write_out(screen().text(&render::why(&screen(), &answer, rows, user_name)))
}

/// Asks about `word`, and also returns the subject that asks about the same resource again.
/// Only the client can tell whether a word is a relative path too.
pub async fn resolve(client: &Client, word: &str, quick: bool) -> Result<(Subject, WhyResponse)> {
    let path = Path::new(word);
    if !(path.is_absolute() || path.starts_with(".") || path.starts_with("..")) {
        let kind = path.metadata().map(|metadata| metadata.file_type());
        let is_holdable =
            kind.is_ok_and(|kind| kind.is_dir() || kind.is_block_device() || kind.is_char_device());
        match client.why(Subject::Word(word.to_owned()), quick).await {
            Ok(answer) if !is_holdable => return Ok((Subject::Resource(word.to_owned()), answer)),
            Ok(answer) if !answer.finished => return Err(ambiguous(word, &answer)),
            Ok(_) => {}
            Err(Error::NotFound(_)) if is_holdable || word.contains('/') => {}
            Err(error) => return Err(error.into()),
        }
    }
    let subject = Subject::Path(canonical(path)?);
    Ok((subject.clone(), client.why(subject, quick).await?))
}

fn ambiguous(word: &str, answer: &WhyResponse) -> Failure {
    let (what, remedy) = match list(&answer.subjects).as_str() {
        "" => ("resource", format!("write ./{word}, CLASS:COUNT or cpu:LIST")),
        ids => ("job", format!("give the job's id, {ids}, or write ./{word}")),
    };
    Failure::refused(format!("{word} is both a {what} and a path here; {remedy}"))
}
