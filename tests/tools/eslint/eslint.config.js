// Lints every script in the repository: tests/run starts eslint at the root.
import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target/"] },
  js.configs.recommended,
  { files: ["examples/**", "tests/**"], languageOptions: { globals: globals.node } },
  { ignores: ["examples/**", "tests/**"], languageOptions: { globals: globals.browser } },
];
