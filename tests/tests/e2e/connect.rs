//! The plugin reaches the cluster wherever kubectl does.

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use axum::{
    Router,
    routing::{get, post},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use spread_tests::{
    Namespace, RUNTIME, eventually_eq,
    manifests::{spread, with},
    sandbox::{HOST, built, free_port, output, tools},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::SANDBOX;

/// A spread, and a kubeconfig of its own that leads to it.
struct Laptop {
    ns: Namespace<'static>,
    home: tempfile::TempDir,
    admin: Value,
}

impl Laptop {
    fn new() -> Self {
        let ns = Namespace::new(&SANDBOX);
        ns.create(&spread("Deployment", "1 -"));
        let admin = serde_json::from_slice(&fs::read(&SANDBOX.kubeconfig).unwrap()).unwrap();
        let laptop = Self { ns, home: tempfile::tempdir().unwrap(), admin };
        laptop.configure(json!({}), json!({}));
        laptop
    }

    fn file(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// The admin's kubeconfig, with these merge patches of its cluster and its user.
    fn configure(&self, cluster: Value, user: Value) {
        let mut config = self.admin.clone();
        config["contexts"][0]["context"]["namespace"] = json!(self.ns.name);
        json_patch::merge(&mut config["clusters"][0]["cluster"], &cluster);
        json_patch::merge(&mut config["users"][0]["user"], &user);
        fs::write(self.file("config"), config.to_string()).unwrap();
    }

    fn status(&self) -> Command {
        let mut plugin = Command::new(built("kubectl-spread"));
        let path = format!("{}:/usr/bin:/bin", tools().display());
        plugin.arg("status").env_clear().env("PATH", path).env("HOME", self.home.path());
        plugin.env("KUBECONFIG", self.file("config"));
        plugin
    }

    /// A token of a service account that may view the namespace. It is a JWT, as OIDC's are.
    fn viewers_token(&self) -> String {
        let account = format!("--serviceaccount={}:default", self.ns.name);
        self.ns
            .kubectl(&["create", "rolebinding", "view", "--clusterrole=view", &account])
            .unwrap();
        let token = self.ns.kubectl(&["create", "token", "default"]).unwrap();
        eventually_eq("it may view", true, || {
            self.ns.kubectl(&["get", "ws", "--token", &token]).is_ok()
        });
        token
    }
}

#[track_caller]
fn assert_connects(command: &mut Command) {
    let printed = output(command).unwrap();
    assert!(printed.contains("/web  Deployment web"), "{printed}");
}

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let printed = output(command).unwrap_err();
    assert!(printed.contains(cause), "{printed}");
}

/// An HTTP and SOCKS5 proxy that leads to one address, whatever it is asked for.
fn proxy_to(server: String) -> String {
    let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    RUNTIME.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(tunnel(BufReader::new(client), server.clone()));
        }
    });
    address
}

async fn tunnel(mut client: BufReader<TcpStream>, server: String) -> std::io::Result<()> {
    if client.fill_buf().await?.starts_with(&[5]) {
        for answer in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
            let _asked = client.read(&mut [0; 512]).await?;
            client.write_all(answer).await?;
        }
    } else {
        while client.read_line(&mut String::new()).await? > 2 {}
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    let mut server = TcpStream::connect(server).await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
}

#[test]
fn it_goes_through_a_proxy_from_the_environment_or_the_kubeconfig() {
    let laptop = Laptop::new();
    let server = laptop.admin["clusters"][0]["cluster"]["server"].as_str().unwrap();
    let proxy = proxy_to(server.trim_start_matches("https://").into());
    assert_connects(laptop.status().env("HTTPS_PROXY", "127.0.0.1:1"));

    // Only the proxy knows this name.
    let behind = json!({"server": format!("https://{HOST}")});
    laptop.configure(behind.clone(), json!({}));
    assert_connects(laptop.status().env("HTTPS_PROXY", format!("http://me:secret@{proxy}")));
    assert_fails(laptop.status().env("HTTPS_PROXY", "127.0.0.1:1"), "through the proxy 127.0.0.1");
    assert_connects(laptop.status().env("https_proxy", &proxy).env("NO_PROXY", "other.test,"));
    for scheme in ["http", "socks5"] {
        let own = json!({"proxy-url": format!("{scheme}://{proxy}")});
        laptop.configure(with(behind.clone(), own), json!({}));
        assert_connects(laptop.status().env("NO_PROXY", "*"));
    }
}

#[test]
fn a_listed_file_may_be_missing_or_empty_but_not_one_that_a_flag_names() {
    let laptop = Laptop::new();
    fs::write(laptop.file("empty"), "").unwrap();
    fs::write(
        laptop.file("bare"),
        "{apiVersion: v1, kind: Config, current-context: '', clusters: null}",
    )
    .unwrap();
    let list =
        std::env::join_paths(["gone", "empty", "bare", "config"].map(|name| laptop.file(name)));
    assert_connects(laptop.status().env("KUBECONFIG", list.unwrap()));
    assert_fails(laptop.status().arg("--kubeconfig=gone"), "cannot use the kubeconfig gone");
    assert_fails(laptop.status().arg("--context=gone"), "the kubeconfig has no context \"gone\"");
}

#[test]
fn it_acts_as_the_user_that_the_flags_name() {
    let laptop = Laptop::new();
    assert_fails(laptop.status().arg("--as=nobody"), "User \"nobody\" cannot list");
    assert_connects(laptop.status().args(["--as=nobody", "--as-group=system:masters"]));
    assert_fails(laptop.status().arg("--token=wrong"), "Unauthorized");
    assert_connects(laptop.status().args([
        "--token",
        &laptop.viewers_token(),
        "--request-timeout=1m",
    ]));
}

#[test]
fn a_credential_plugin_runs_once() {
    let laptop = Laptop::new();
    let in_seconds =
        |seconds| json!(jiff::Timestamp::now() + jiff::SignedDuration::from_secs(seconds));
    let configure = |command: &str, expiry| {
        let status = json!({"token": laptop.admin["users"][0]["user"]["token"], "expirationTimestamp": expiry});
        let version = "client.authentication.k8s.io/v1";
        let answer = json!({"apiVersion": version, "kind": "ExecCredential", "status": status});
        let exec = json!({
            "apiVersion": version,
            "command": command,
            "args": ["-c", r#"echo "$KUBERNETES_EXEC_INFO" >>"$HOME/runs"; echo "$ANSWER""#],
            "env": [{"name": "ANSWER", "value": answer.to_string()}],
            "interactiveMode": "IfAvailable",
            "provideClusterInfo": true,
            "installHint": "ask for it",
        });
        laptop.configure(json!({}), json!({"token": null, "exec": exec}));
    };
    for expiry in [Value::Null, in_seconds(50), in_seconds(900)] {
        configure("sh", expiry);
        assert_connects(&mut laptop.status());
        let runs = fs::read_to_string(laptop.file("runs")).unwrap();
        assert!(runs.lines().count() == 1 && runs.contains("\"server\":\"https://127"), "{runs}");
        fs::remove_file(laptop.file("runs")).unwrap();
    }
    configure("no-such-plugin", Value::Null);
    assert_fails(&mut laptop.status(), "cannot run the credential plugin no-such-plugin");
    assert_fails(&mut laptop.status(), "ask for it");
}

#[test]
fn an_expired_oidc_token_is_refreshed_once_and_kubectl_stays_logged_in() {
    let laptop = Laptop::new();
    let (address, refreshes) = (format!("127.0.0.1:{}", free_port()), Arc::new(AtomicU32::new(0)));
    let issuer = format!("https://{address}");
    let json = |body: Value| ([("content-type", "application/json")], body.to_string());
    let discovery = json(json!({"token_endpoint": format!("{issuer}/token")}));
    let tokens =
        json!({"access_token": "a", "id_token": laptop.viewers_token(), "refresh_token": "second"});
    let counted = refreshes.clone();
    let refresh = move |form: String| async move {
        assert!(form.contains("refresh_token=first"), "{form}");
        counted.fetch_add(1, Ordering::Relaxed);
        json(tokens)
    };
    let routes = Router::new()
        .route("/.well-known/openid-configuration", get(|| async { discovery }))
        .route("/token", post(refresh));
    let _issuer = SANDBOX.serve(&address, routes);
    let ca = SANDBOX.processes.folder().join("ca.crt");
    let config = json!({
        "idp-issuer-url": issuer,
        "idp-certificate-authority": ca,
        "client-id": "kubectl",
        "client-secret": "secret",
        "id-token": format!("e30.{}.e30", BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp": 1}"#)),
        "refresh-token": "first",
    });
    let user = json!({"token": null, "auth-provider": {"name": "oidc", "config": config}});

    laptop.configure(json!({}), user.clone());
    (0..2).for_each(|_| assert_connects(&mut laptop.status()));
    assert_eq!(refreshes.load(Ordering::Relaxed), 1);
    assert!(fs::read_to_string(laptop.file("config")).unwrap().contains("refresh-token: second"));

    laptop.configure(json!({}), user);
    assert_connects(laptop.status().env("PATH", laptop.home.path()).env("SSL_CERT_FILE", ca));
    assert_eq!(refreshes.load(Ordering::Relaxed), 2);
}

#[test]
fn a_token_file_may_end_in_a_newline_and_a_group_needs_its_user() {
    let laptop = Laptop::new();
    fs::write(laptop.file("token"), laptop.viewers_token().trim().to_owned() + "\r\n").unwrap();
    laptop.configure(json!({}), json!({"token": null, "tokenFile": laptop.file("token")}));
    assert_connects(&mut laptop.status());
    assert_fails(laptop.status().args(["--as-group", "ops"]), "need --as");
}
