"""What differs by provider: its account in the gateway's config, and the variables for its SDKs."""


def account(kind, url):
    extra = {
        "e2b": {"sandbox_url": url, "accept_gaps": ["token"]},
        "daytona": {"accept_gaps": ["dns", "wildcards"], "options": {"v0_plan": "tier-3"}},
        "modal": {"api_key_id": "ak-provider"},
    }.get(kind)
    return extra is not None and {"api_url": url, "api_key": {"file": "provider.key"}} | extra


def sdk_env(url, token, ca_file):
    names = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "MODAL_EXTRA_CA_CERT_FILE"]
    trust = dict.fromkeys(names, str(ca_file)) if ca_file else {}
    return trust | {
        "E2B_API_KEY": token,
        "E2B_API_URL": url,
        "E2B_SANDBOX_URL": url,
        "E2B_VOLUME_API_URL": url,
        "E2B_VALIDATE_API_KEY": "false",
        "E2B_DOMAIN": "localhost",
        "DAYTONA_API_KEY": token,
        "DAYTONA_API_URL": f"{url}/daytona/v0",
        "DAYTONA_V0_API_URL": f"{url}/daytona/v0",
        "DAYTONA_V2_API_URL": f"{url}/daytona/v2",
        "DAYTONA_SANDBOX_EVENTS": "0",
        "DAYTONA_USE_DEPRECATED_POLLING": "true",
        "MODAL_SERVER_URL": url,
        "MODAL_TOKEN_ID": "sandgate",
        "MODAL_TOKEN_SECRET": token,
        "SANDGATE_URL": url,
        "SANDGATE_TOKEN": token,
    }
