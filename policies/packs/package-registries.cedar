// Lets every agent reach the public package registries.

@id("package-registries")
permit (principal, action == Action::"connect", resource)
when {
  resource in [
    Allowlist::"pypi", Allowlist::"npm", Allowlist::"crates", Allowlist::"go", Allowlist::"maven", Allowlist::"rubygems",
    Allowlist::"nuget", Allowlist::"conda", Allowlist::"debian", Allowlist::"ubuntu", Allowlist::"alpine",
    Allowlist::"toolchain-downloads"
  ]
};
