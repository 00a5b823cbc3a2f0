//! One command of a hook, through the API server's `exec`.
//!
//! A command has ended only if its node's runtime says how. A connection that just closes proves nothing.

mod spdy;

use http::{StatusCode, header};
use hyper_util::rt::TokioIo;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use spread_core::{hook::Command, objects::Id};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::Notify,
    time::timeout,
};

use self::spdy::{Frame, Stream};
use super::http::MAX_REPLY_MIB;

const BROKE_OFF: &str = "the connection broke off before the command had ended";

/// Returns the exit code, and the standard output followed by the standard error. An error quotes
/// neither the command nor its output.
pub async fn run(
    client: &kube::Client,
    pod: &Id,
    command: &Command,
) -> Result<(i32, String), String> {
    let run = async { exchange(connect(client, pod, command).await?, command).await };
    let silence = |_| format!("the command did not end within {} s", command.timeout.as_secs());
    timeout(command.timeout, run).await.map_err(silence)?
}

async fn connect(
    client: &kube::Client,
    Id { namespace, name }: &Id,
    command: &Command,
) -> Result<impl AsyncRead + AsyncWrite + use<>, String> {
    let Command { container, arguments, stdin, .. } = command;
    let parameter = |key, value| format!("&{key}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
    let uri = format!(
        "/api/v1/namespaces/{namespace}/pods/{name}/exec?stdout=true&stderr=true&stdin={}{}{}",
        stdin.is_some(),
        parameter("container", container),
        String::from_iter(arguments.iter().map(|argument| parameter("command", argument))),
    );
    let request = http::Request::post(uri)
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, "SPDY/3.1")
        .header("X-Stream-Protocol-Version", "v4.channel.k8s.io")
        .body(kube::client::Body::empty())
        .map_err(|_| "the command is too long for a URL; use stdin")?;
    let response = client.send(request).await.map_err(|_| "cannot reach the API server")?;
    match response.status() {
        StatusCode::SWITCHING_PROTOCOLS => {
            Ok(TokioIo::new(hyper::upgrade::on(response).await.map_err(|_| BROKE_OFF)?))
        }
        StatusCode::BAD_REQUEST => {
            Err(format!("pod {name} has no container {container} that runs"))
        }
        other => Err(format!("the API server answered the exec with HTTP {}", other.as_u16())),
    }
}

async fn exchange(
    connection: impl AsyncRead + AsyncWrite,
    Command { stdin, .. }: &Command,
) -> Result<(i32, String), String> {
    let ((reader, mut writer), takes_stdin) = (tokio::io::split(connection), Notify::new());
    // Errors of writing are ignored. A broken connection also fails the read, and a program need not
    // read all of its input.
    let write = async {
        let streams =
            Stream::ALL.into_iter().filter(|one| *one != Stream::Stdin || stdin.is_some());
        drop(writer.write_all(&Vec::from_iter(streams.flat_map(Stream::open))).await);
        drop(writer.flush().await);
        if let Some(text) = stdin {
            takes_stdin.notified().await;
            drop(writer.write_all(&Stream::Stdin.send(text.as_bytes())).await);
            drop(writer.flush().await);
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = read(reader, &takes_stdin) => outcome,
        never = write => never,
    }
}

/// Reads until the command's status is complete. The runtime sends that after all output.
async fn read(
    mut reader: impl AsyncRead + Unpin,
    takes_stdin: &Notify,
) -> Result<(i32, String), String> {
    let [mut status, mut stdout, mut stderr] = [const { Vec::new() }; 3];
    loop {
        let (so_far, more) = match Frame::read(&mut reader).await.map_err(|_| BROKE_OFF)? {
            Frame::Data(Stream::Error, more) => (&mut status, more),
            Frame::Data(Stream::Stdout, more) => (&mut stdout, more),
            Frame::Data(Stream::Stderr, more) => (&mut stderr, more),
            Frame::Accepted(Stream::Stdin) => {
                takes_stdin.notify_one();
                continue;
            }
            _ => continue,
        };
        so_far.extend(more);
        if so_far.len() > MAX_REPLY_MIB << 20 {
            return Err(format!("the output is larger than {MAX_REPLY_MIB} MiB"));
        }
        if let Ok(status) = serde_json::from_slice(&status) {
            let output = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
            return Ok((exit_code(&status)?, output));
        }
    }
}

/// The status's own message is not passed on, since it can quote the command.
fn exit_code(status: &Status) -> Result<i32, &'static str> {
    let mut causes = status.details.iter().flat_map(|details| details.causes.iter().flatten());
    let code = causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"));
    match code.and_then(|cause| cause.message.as_ref()?.parse().ok()) {
        Some(code) => Ok(code),
        None if status.status.as_deref() == Some("Success") => Ok(0),
        None => {
            Err("the command did not start; check that its container runs, and has that program")
        }
    }
}
