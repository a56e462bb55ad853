//! A client that does not behave: `pest SOCKET WHAT ARG...`. It prints `ready` once it is at it.
//!
//! | Words | It |
//! | --- | --- |
//! | `idle N` | Opens N connections, and says nothing |
//! | `half N` | Starts N calls, and sends half of each one's message |
//! | `deaf METHOD N` | Makes N calls, and reads no answer. `Events` follows |
//! | `flood METHOD N` | Keeps N calls under way |
//! | `junk` | Connects, sends what is not HTTP, and hangs up, over and over |
//! | `call METHOD TEXT TIMES` | Makes one call with TEXT, repeated, as its first field, prints the status and exits |
//! | `launch SCRIPT` | Submits a job, and runs a shell script as its child, with the job's id in `$1` |
//! | `turncoat UID` | Connects as that user, becomes root again, and does the same with a `Submit` |

use std::io::Write;
use std::os::unix::net::UnixStream;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Uid, seteuid};

const CALLS_PER_CONNECTION: usize = 100;
const FOLLOW: [u8; 2] = [8, 1];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let words: Vec<_> = args.iter().map(String::as_str).collect();
    let (socket, number) = (words[0], |text: &str| text.parse::<usize>().unwrap());
    let most = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let dial = || UnixStream::connect(socket).unwrap();
    let mut kept = Vec::new();
    match words[1..] {
        ["idle", n] => (0..number(n)).for_each(|_| std::mem::forget(dial())),
        ["half", n] => {
            for mut connection in connections(dial, number(n)).await {
                let (answer, mut body) = connection.send_request(head("Submit"), false).unwrap();
                body.send_data(frame(&[0; 1000]).slice(..500), false).unwrap();
                kept.push((answer, Some(body)));
            }
            barrier(dial()).await;
        }
        ["deaf", method, n] => {
            let message = if method == "Events" { &FOLLOW[..] } else { &[] };
            for mut connection in connections(dial, number(n)).await {
                std::mem::forget(call(&mut connection, method, message).await.await);
            }
        }
        ["flood", method, n] => {
            let (answered, mut answers) = tokio::sync::mpsc::channel(1);
            for mut connection in connections(dial, number(n)).await {
                let (method, answered) = (method.to_owned(), answered.clone());
                tokio::spawn(async move {
                    loop {
                        status(call(&mut connection, &method, &[]).await).await;
                        let _ = answered.try_send(());
                    }
                });
            }
            answers.recv().await;
        }
        ["junk"] => {
            println!("ready");
            loop {
                let _ = dial().write_all(&[0xff; 4096]);
            }
        }
        ["call", method, text, times] => {
            let text = text.repeat(number(times));
            // Three bytes of length, of which the last ones may be padding.
            let len = [0, 7, 14].map(|shift| (text.len() >> shift) as u8 & 0x7f);
            let message = [&[10, len[0] | 0x80, len[1] | 0x80, len[2]], text.as_bytes()].concat();
            let answer = call(&mut connect(dial()).await, method, &message).await;
            return println!("{}", status(answer).await);
        }
        ["launch", script] => {
            let answer = call(&mut connect(dial()).await, "Submit", &[]).await.await.unwrap();
            let reply = answer.into_body().data().await.unwrap().unwrap();
            // After gRPC's five bytes, and the field's two.
            let id = str::from_utf8(&reply[7..23]).unwrap();
            let mut child = std::process::Command::new("sh");
            child.args(["-c", script, "sh", id]).status().unwrap();
            return;
        }
        ["turncoat", uid] => {
            seteuid(Uid::from_raw(number(uid) as u32)).unwrap();
            let stream = dial();
            seteuid(Uid::from_raw(0)).unwrap();
            return println!(
                "{}",
                status(call(&mut connect(stream).await, "Submit", &[]).await).await
            );
        }
        _ => panic!("unknown words {words:?}"),
    }
    println!("ready");
    std::future::pending().await
}

async fn connect(stream: UnixStream) -> SendRequest<Bytes> {
    stream.set_nonblocking(true).unwrap();
    let stream = tokio::net::UnixStream::from_std(stream).unwrap();
    let (requests, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    requests
}

/// A handle for each of `calls`.
async fn connections(dial: impl Fn() -> UnixStream, calls: usize) -> Vec<SendRequest<Bytes>> {
    let mut all = Vec::new();
    while all.len() < calls {
        let share = CALLS_PER_CONNECTION.min(calls - all.len());
        all.extend(std::iter::repeat_n(connect(dial()).await, share));
    }
    all
}

/// A round trip, by the end of which what was queued before has been sent.
async fn barrier(stream: UnixStream) {
    status(call(&mut connect(stream).await, "Status", &[]).await).await;
}

fn head(method: &str) -> http::Request<()> {
    let request = http::Request::post(format!("http://localhost/holdover.v1.Holdover/{method}"));
    request.header("content-type", "application/grpc").header("te", "trailers").body(()).unwrap()
}

fn frame(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

async fn call(connection: &mut SendRequest<Bytes>, method: &str, message: &[u8]) -> ResponseFuture {
    std::future::poll_fn(|cx| connection.poll_ready(cx)).await.unwrap();
    let (answer, mut body) = connection.send_request(head(method), false).unwrap();
    let _ = body.send_data(frame(message), true);
    answer
}

/// Reads an answer to its end, and gives gRPC's code and message.
async fn status(answer: ResponseFuture) -> String {
    let Ok((head, mut body)) = answer.await.map(http::Response::into_parts) else {
        return "reset".to_owned();
    };
    while let Some(Ok(data)) = body.data().await {
        let _ = body.flow_control().release_capacity(data.len());
    }
    let headers = body.trailers().await.ok().flatten().unwrap_or(head.headers);
    let text = |name| headers.get(name).map_or("", |value| value.to_str().unwrap());
    format!("{} {}", text("grpc-status"), text("grpc-message").replace("%20", " "))
}
