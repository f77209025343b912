-- Quarto gives a copy button only to code that has a language, and our commands are indented blocks without one.
local function skip_outputs(div)
  if div.classes:includes("cell-output") then
    return div, false
  end
end

local function as_code(block)
  if #block.classes == 0 then
    block.classes = { "default" }
    return block
  end
end

return { { traverse = "topdown", Div = skip_outputs, CodeBlock = as_code } }
