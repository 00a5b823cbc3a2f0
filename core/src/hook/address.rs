//! Where a hook may dial.

use std::net::{IpAddr, SocketAddr};

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::objects::Endpoint;

/// The address at which to call a pod. Refuses an address that would reach the pod's node, our own pod
/// or a metadata service.
pub fn address(
    pod: &Endpoint,
    port: &IntOrString,
    allow_loopback: bool,
) -> Result<SocketAddr, String> {
    let name = &pod.id.name;
    // A finished pod still shows its address, which another pod may have by now.
    let ip = if pod.phase == crate::objects::Phase::Finished { None } else { pod.ip };
    let ip = ip.ok_or_else(|| format!("pod {name} has no address"))?.to_canonical();
    let (is_link_local, is_no_host) = match ip {
        IpAddr::V4(ip) => (ip.is_link_local(), ip.octets()[0] == 0 || ip.is_broadcast()),
        IpAddr::V6(ip) => (ip.is_unicast_link_local(), ip.is_unspecified()),
    };
    let refusals = [
        (pod.host_network, "uses its node's network"),
        (ip.is_loopback() && !allow_loopback, "has a loopback address"),
        (is_link_local, "has a link-local address"),
        (is_no_host || ip.is_multicast(), "has an address that is no single host's"),
    ];
    if let Some((_, why)) = refusals.into_iter().find(|(applies, _)| *applies) {
        return Err(format!("pod {name} {why}, which hooks never call"));
    }
    let number = match port {
        IntOrString::Int(number) => {
            u16::try_from(*number).map_err(|_| format!("{number} is no port"))?
        }
        IntOrString::String(port) => {
            *pod.ports.get(port).ok_or_else(|| format!("pod {name} has no port named {port:?}"))?
        }
    };
    Ok(SocketAddr::new(ip, number))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::{Phase, Pod};

    fn at(ip: &str) -> Endpoint {
        Endpoint {
            ip: ip.parse().ok(),
            ports: [("admin".into(), 81)].into(),
            ..Endpoint::default()
        }
    }

    #[test]
    fn only_a_pods_own_unicast_address_is_dialled() {
        let port = IntOrString::Int(80);
        for (pod, allow_loopback, reason) in [
            (at("127.0.0.1"), false, "loopback"),
            (at("::1"), false, "loopback"),
            (at("::ffff:127.1.2.3"), false, "loopback"),
            (at("169.254.0.7"), true, "link-local"),
            (at("::ffff:169.254.0.7"), true, "link-local"),
            (at("fe80::1"), true, "link-local"),
            (at("0.0.0.0"), true, "no single host"),
            (at("0.1.2.3"), true, "no single host"),
            (at("::"), true, "no single host"),
            (at("224.0.0.1"), true, "no single host"),
            (at("255.255.255.255"), true, "no single host"),
            (at(""), true, "has no address"),
            (
                Endpoint {
                    pod: Pod { phase: Phase::Finished, ..Pod::default() },
                    ..at("10.0.0.1")
                },
                true,
                "has no address",
            ),
            (Endpoint { host_network: true, ..at("10.0.0.1") }, true, "its node's network"),
        ] {
            let refusal = address(&pod, &port, allow_loopback).unwrap_err();
            assert!(refusal.contains(reason), "{:?}: {refusal}", pod.ip);
        }
        assert_eq!(address(&at("127.1.0.1"), &port, true).unwrap().to_string(), "127.1.0.1:80");
    }

    #[test]
    fn a_port_is_found_by_name() {
        let named = |name: &str| {
            address(&at("fd00::1"), &IntOrString::String(name.into()), false)
                .map(|found| found.to_string())
        };
        assert_eq!(named("admin").unwrap(), "[fd00::1]:81");
        assert!(named("http").unwrap_err().contains("no port named \"http\""));
    }
}
