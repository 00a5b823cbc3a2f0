//! One command of a hook, through the API server's `exec`.

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Status};
use kube::{Api, api::AttachParams};
use spread_core::{hook::Command, objects::Id};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::http::MAX_REPLY_MIB;

/// The exit code, and the standard output followed by the standard error. An error quotes neither
/// the command nor its output.
pub(super) async fn run(
    client: &kube::Client,
    pod: &Id,
    command: &Command,
) -> Result<(i32, String), String> {
    let silence = |_| format!("the command did not end within {} s", command.timeout.as_secs());
    timeout(command.timeout, exchange(client, pod, command)).await.map_err(silence)?
}

async fn exchange(
    client: &kube::Client,
    pod: &Id,
    command: &Command,
) -> Result<(i32, String), String> {
    let params =
        AttachParams::default().container(&command.container).stdin(command.stdin.is_some());
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace);
    let process = pods.exec(&pod.name, &command.arguments, &params).await;
    let mut process = process.map_err(|error| match error {
        kube::Error::Api(status) if status.code == 400 => {
            format!("pod {} has no container {} that runs", pod.name, command.container)
        }
        kube::Error::Api(status) => {
            format!("the API server answered the exec with HTTP {}", status.code)
        }
        _ => "cannot reach the API server".into(),
    })?;
    let (stdin, status) = (process.stdin(), process.take_status());
    let write = async {
        // A program need not read it all.
        if let Some((mut stdin, text)) = stdin.zip(command.stdin.as_ref()) {
            drop(stdin.write_all(text.as_bytes()).await);
            drop(stdin.shutdown().await);
        }
        std::future::pending().await
    };
    let read = async { tokio::try_join!(read(process.stdout()), read(process.stderr())) };
    let (stdout, stderr) = tokio::select! {
        output = read => output?,
        never = write => never,
    };
    let status = match status {
        Some(status) => status.await,
        None => None,
    };
    let code = exit_code(&status.ok_or("the connection broke off")?)?;
    Ok((code, String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned()))
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>, String> {
    let (mut bytes, limit) = (Vec::new(), MAX_REPLY_MIB << 20);
    if let Some(stream) = stream {
        let read = stream.take(limit as u64 + 1).read_to_end(&mut bytes).await;
        read.map_err(|_| "the output broke off")?;
    }
    (bytes.len() <= limit)
        .then_some(bytes)
        .ok_or_else(|| format!("the output is larger than {MAX_REPLY_MIB} MiB"))
}

/// The status's message can quote the command.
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
