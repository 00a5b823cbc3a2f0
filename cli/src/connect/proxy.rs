//! Which proxy kubectl would use to reach a server.
//!
//! kube 5.3 chooses differently: it applies `NO_PROXY` to the kubeconfig's `proxy-url` too, ignores
//! `HTTP_PROXY`, and sends loopback addresses through the proxy. Its `NO_PROXY` matcher is private.

use std::net::IpAddr;

use anyhow::Context;
use http::Uri;
use hyper_util::client::proxy::matcher::Matcher;

/// The kubeconfig's `proxy-url` always applies. A proxy from the environment does not apply to a
/// loopback address, or to a server that `NO_PROXY` lists.
pub fn choose(
    server: &Uri,
    proxy_url: Option<String>,
    variable: impl Fn(&str) -> Option<String>,
) -> anyhow::Result<Option<Uri>> {
    let either_case = |name: &str| {
        let values = [variable(name), variable(&name.to_lowercase())];
        values.into_iter().flatten().find(|value| !value.is_empty())
    };
    let is_plain = server.scheme_str() == Some("http");
    let name = if is_plain { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let port = server.port_u16().unwrap_or(if is_plain { 80 } else { 443 });
    let no_proxy = either_case("NO_PROXY").unwrap_or_default();
    let (source, proxy) = match (proxy_url.filter(|url| !url.is_empty()), either_case(name)) {
        (Some(url), _) => ("the kubeconfig's proxy-url", url),
        (None, Some(url)) if !is_exempt(server, port, &no_proxy) => (name, url),
        _ => return Ok(None),
    };
    let proxy = if proxy.contains("://") { proxy } else { format!("http://{proxy}") };
    // The URL may contain a password, so the error does not quote it.
    proxy.parse().map(Some).with_context(|| format!("{source} is no URL"))
}

fn is_exempt(server: &Uri, port: u16, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
        return true;
    }
    let port = format!(":{port}");
    no_proxy.split(',').map(str::trim).any(|entry| {
        // hyper-util's matcher supports neither ports nor a leading star, so we strip both. Unlike
        // kubectl, it also takes ".a" to match the host "a", which we exclude below.
        let pattern =
            entry.trim_start_matches('*').trim_end_matches(&port).trim_matches(['[', ']']);
        let matcher = Matcher::builder().all("http://proxy").no(pattern).build();
        entry == "*"
            || (pattern.strip_prefix('.') != Some(host) && matcher.intercept(server).is_none())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(server: &str, proxy_url: Option<&str>, no_proxy: &str) -> Option<String> {
        let variable = |name: &str| match name {
            "https_proxy" => Some("proxy:3128".into()),
            "HTTPS_PROXY" => Some(String::new()),
            "NO_PROXY" => Some(no_proxy.into()),
            _ => None,
        };
        let chosen = choose(&server.parse().unwrap(), proxy_url.map(String::from), variable);
        chosen.unwrap().map(|url| url.to_string())
    }

    #[test]
    fn the_environment_applies_unless_the_server_is_exempt() {
        let (api, ip) = ("https://api.corp.test:6443", "https://10.1.2.3");
        for no_proxy in ["", ",", "other.test,", "corp.test:443", ".api.corp.test", "10.0.0.0/8"] {
            assert_eq!(chosen(api, None, no_proxy).unwrap(), "http://proxy:3128/", "{no_proxy}");
        }
        for (server, no_proxy) in [
            (api, "a.test, corp.test,"),
            (api, "*.corp.test"),
            (api, "api.corp.test:6443"),
            (ip, "10.0.0.0/8"),
            (ip, "*"),
            ("https://[fd00::1]:6443", "[fd00::1]:6443"),
            ("https://127.0.0.1:6443", ""),
            ("https://localhost", ""),
            ("http://api.corp.test", ""),
        ] {
            assert_eq!(chosen(server, None, no_proxy), None, "{server} {no_proxy}");
        }
    }

    #[test]
    fn the_kubeconfigs_proxy_always_applies() {
        let chosen = chosen("https://127.0.0.1", Some("socks5://own:1080"), "*");
        assert_eq!(chosen.unwrap(), "socks5://own:1080/");
    }
}
