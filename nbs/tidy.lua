-- nbdev links each definition to its source on GitHub, and each name in backticks to its definition.
-- The repository has no URL and internal names have no entry, so those two kinds of link are taken out.
-- nbdev renders copies of the project in other folders, so Python is asked where the package is.
local find = "import importlib.util as u; print(u.find_spec('fastai_dynsample').origin, end='')"
local file = assert(io.open(pandoc.pipe("python", { "-c", find }, "")))
local init = file:read("a")
file:close()

function Link(link)
  if link.target:match("^/blob/") then
    return {}
  end
  if link.target:match("digits%.html") or link.target:match("checks%.html") then -- The reference page has these
    return link.content
  end
  local name = pandoc.utils.stringify(link.content)
  local automatic = not link.target:match("^https?:") and link.target:match("%.html#(.+)$") == name:lower()
  if automatic and not init:find('"' .. name:match("^[^.]*") .. '"', 1, true) then
    return link.content
  end
end

-- Signatures name each type by its full path, which pushes the comments out of sight.
function CodeBlock(block)
  if block.text:match("^def [%w_]+%(\n") then
    for _, path in ipairs({ "collections%.abc%.", "typing%.", "fastai_dynsample%.[%l_.]+%.", "matplotlib%.axes%._axes%." }) do
      block.text = block.text:gsub(path, "")
    end
    block.text = block.text:gsub("numpy%.ndarray%b[]", "ndarray")
    return block
  end
end

-- Pandoc gives a table with long lines equal columns. The browser shares the width better.
-- The headings also become CSS variables, which styles.css shows beside each cell on a phone.
function Table(tbl)
  for i, spec in ipairs(tbl.colspecs) do
    tbl.colspecs[i] = { spec[1] }
  end
  local headings = {}
  for i, cell in ipairs(tbl.head.rows[1] and tbl.head.rows[1].cells or {}) do
    headings[i] = string.format("--heading-%d: %q;", i, pandoc.utils.stringify(cell.contents))
  end
  return pandoc.Div(tbl, { class = "rows", style = table.concat(headings) })
end
