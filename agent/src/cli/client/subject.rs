//! What the argument of `why` or `wait` stands for. Only the client can tell whether it is a path too.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use holdover_api::v1::why_request::Subject;
use holdover_api::v1::{WhyRequest, WhyResponse};
use tonic::{Code, Response};

use super::{Api, Client, full_path};
use crate::util::failure::Failure;
use crate::util::text::list;

impl Client {
    /// The inner error says that the agent does not know the subject.
    pub async fn why(
        &self,
        subject: Subject,
        quick: bool,
    ) -> Result<Result<WhyResponse, Failure>, Failure> {
        let why =
            async |api: &mut Api| match api.why(WhyRequest { subject: Some(subject), quick }).await
            {
                Err(unknown) if unknown.code() == Code::NotFound => {
                    Ok(Response::new(Err(self.failure(&unknown))))
                }
                answer => answer.map(|answer| answer.map(Ok)),
            };
        self.ask(why).await
    }

    /// The answer about a word, with the subject that asks about the same resource again.
    pub async fn explain(
        &self,
        word: &str,
        quick: bool,
    ) -> Result<(Subject, WhyResponse), Failure> {
        let path = Path::new(word);
        if !(path.is_absolute() || path.starts_with(".") || path.starts_with("..")) {
            let is_holdable = path
                .metadata()
                .map(|about| about.file_type())
                .is_ok_and(|kind| kind.is_dir() || kind.is_block_device() || kind.is_char_device());
            match self.why(Subject::Word(word.to_owned()), quick).await? {
                Ok(answer) if !is_holdable => {
                    return Ok((Subject::Resource(word.to_owned()), answer));
                }
                Ok(answer) if !answer.finished => return Err(ambiguous(word, &answer)),
                Err(unknown) if !is_holdable && !word.contains('/') => return Err(unknown),
                _ => {}
            }
        }
        let subject = Subject::Path(full_path(path)?);
        Ok((subject.clone(), self.why(subject, quick).await??))
    }
}

fn ambiguous(word: &str, answer: &WhyResponse) -> Failure {
    Failure::refused(match list(&answer.subjects) {
        ids if ids.is_empty() => format!(
            "{word} is both a resource and a path here; write ./{word}, CLASS:COUNT or cpu:LIST"
        ),
        ids => format!(
            "{word} is both a job and a path here; give the job's id, {ids}, or write ./{word}"
        ),
    })
}
