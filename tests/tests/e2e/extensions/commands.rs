//! What the API server passes on of a command's end. Real commands run on the real nodes.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use serde_json::json;
use spread_tests::{Namespace, RUNTIME, manifests::with};
use spread_webhook::tls::{Identity, Pair};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpListener,
    task::JoinSet,
};

use super::{
    EXTENDED,
    grid::{KIND, add_site, expect_units, grid},
};

/// Gives the namespace's one site a kubelet that hangs up in mid-command for as long as it `is_dropping`.
fn kubelet(ns: &Namespace<'_>, is_dropping: Arc<AtomicBool>) -> JoinSet<()> {
    let read = |name| fs::read_to_string(EXTENDED.processes.folder().join(name)).unwrap();
    let identity = Arc::new(Identity::default());
    identity.set(&Pair { cert: read("server.crt"), key: read("server.key") }).unwrap();
    let tls = identity.acceptor(None).unwrap();
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let status = json!({
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.local_addr().unwrap().port()}},
    });
    ns.api
        .patch(&format!("/api/v1/nodes/{}-1/status", ns.name), &json!({"status": status}))
        .unwrap();
    let serve = async move {
        while let Ok((connection, _)) = listener.accept().await {
            let connection = tls.accept(connection).await.unwrap();
            drop(exec(connection, is_dropping.load(Ordering::SeqCst)).await);
        }
    };
    let mut server = JoinSet::new();
    server.spawn_on(serve, RUNTIME.handle());
    server
}

/// Accepts each stream, reads standard input to its end, and reports exit code 0 unless it `drops`.
async fn exec(connection: impl AsyncRead + AsyncWrite + Unpin, drops: bool) -> std::io::Result<()> {
    let (mut connection, mut line) = (BufReader::new(connection), String::new());
    while connection.read_line(&mut line).await? > 2 {}
    let upgrade = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\
                   X-Stream-Protocol-Version: v4.channel.k8s.io\r\n\r\n";
    connection.write_all(upgrade.as_bytes()).await?;
    loop {
        let (head, flags_and_length) = (connection.read_u32().await?, connection.read_u32().await?);
        let mut payload = vec![0; (flags_and_length & 0xff_ffff) as usize];
        connection.read_exact(&mut payload).await?;
        if head == 0x8003_0001 {
            connection.write_all(&[&[0x80, 3, 0, 2, 0, 0, 0, 4], &payload[..4]].concat()).await?;
        } else if flags_and_length >> 24 == 1 {
            break;
        }
    }
    if !drops {
        let status = br#"{"status":"Success"}"#;
        connection
            .write_all(&[&[0, 0, 0, 1, 0, 0, 0, status.len() as u8], &status[..]].concat())
            .await?;
    }
    connection.shutdown().await
}

#[test]
fn a_drain_does_not_pass_on_a_command_whose_kubelet_hung_up() {
    let ns = Namespace::new(&EXTENDED);
    add_site(&ns, "1", "a");
    let is_dropping = Arc::new(AtomicBool::new(true));
    let _kubelet = kubelet(&ns, is_dropping.clone());
    let steps =
        json!([{"exec": {"container": "main", "command": ["drain"], "stdin": "${member}"}}]);
    ns.create(&with(
        grid(json!({"nodeLabel": ns.name})),
        json!({"spec": {"drain": {"steps": steps}}}),
    ));
    expect_units(&ns, "a Ready 2/2; 1 1 1");

    ns.patch(KIND, json!({"spec": {"template": {"replicas": 1}}}));
    ns.expect_condition(KIND, "Ready", "HookFailed", "broke off before the command had ended");
    assert_eq!(ns.pods().len(), 2);
    is_dropping.store(false, Ordering::SeqCst);
    expect_units(&ns, "a Ready 1/1; 1 1 1");
}
