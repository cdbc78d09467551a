#!/usr/bin/env bash
# Validate what `stream_schema` says of the example and the tests' models, with the official parser.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=.venv-asyncapi
npm install --silent --prefix $folder @asyncapi/parser@3
TEST_DATABASE=sqlite .venv/bin/python manage.py stream_schema --settings tests.settings > $folder/document.json
cd $folder
node -e '
const text = require("fs").readFileSync("document.json", "utf8");
new (require("@asyncapi/parser").Parser)().parse(text).then(({document, diagnostics}) => {
  const errors = diagnostics.filter((found) => found.severity === 0);
  errors.forEach((error) => console.error(error.path.join("/"), error.message));
  if (!document || errors.length) process.exit(1);
  console.log(`Valid, with ${document.messages().length} messages.`);
});'
